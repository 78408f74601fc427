apiVersion: v2
type: library
name: stepguard-lib
description: Adds the Stepguard egress gateway to any pod, as a native sidecar
version: 0.2.1
appVersion: 0.2.1
