image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: stepguard
  tag: 0.2.1
  digest: ""  # sha256:..., in place of the tag
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# Secrets of the pod's namespace. A key appears, in the gateway's container alone, as
# /etc/stepguard/secrets/SECRET/KEY. A missing Secret makes only its own credentials unavailable.
secrets: [stepguard]

# The gateway sizes its buffers and workers to fit the memory limit; see "Sizing" in docs/operations.md.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

# No other container of the pod may run as this user.
uid: 8470

# Added to the pod's grace period. Keep it 15 above the policy's drain_seconds.
shutdownSeconds: 40

proxy:
  enabled: false
  # A kubernetes.io/tls Secret that holds the proxy door's CA. Without one, each sidecar makes its own.
  caSecret: ""
  # More names for a sidecar's NO_PROXY, such as the engine's. It has the API server and lockdown.allow already.
  bypass: []

# For the gateway's container, such as a volume for the policy's files.root.
env: []
volumes: []
volumeMounts: []

# The rest is for sidecars alone.

# The name of the Stepguard release that holds the policy.
release: stepguard

# Lets only the gateway leave the pod. Its init container needs NET_ADMIN, which `restricted` forbids.
lockdown:
  enabled: false
  allow: []  # such as 10.96.4.7:7233
  allowDns: false
  allowApiServer: false
