apiVersion: v2
type: application
name: stepguard
description: An egress gateway for workflow steps, as a sidecar or shared
version: 0.2.1
appVersion: 0.2.1
kubeVersion: ">=1.30.0-0"  # native sidecars, and a preStop sleep
dependencies:
  - {name: stepguard-lib, alias: gateway, version: 0.2.1}
