apiVersion: v2
name: stepguard-examples
description: One payment, sent through Stepguard by each workflow engine
version: 0.2.1
dependencies:
  - name: stepguard-lib
    alias: stepguard
    version: 0.2.1
    repository: file://../../helm/stepguard/charts/stepguard-lib
