# For Helm 4, whose post-renderers are plugins. `stepguard` must be on PATH.
apiVersion: v1
type: postrenderer/v1
name: stepguard
version: 0.2.1
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: stepguard
      args: [inject]
