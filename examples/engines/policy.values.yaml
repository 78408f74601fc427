# Values for helm/stepguard: the policy that the examples run under.
policy:
  credentials:
    billing:
      type: bearer
      secret: {file: /etc/stepguard/secrets/stepguard/billing-token}
      origins: ["https://billing.example"]
  # A journal in the sidecar's memory would end with the pod, which is just when an engine runs a step again.
  state:
    url: redis://valkey:6379/0
    key: {file: /etc/stepguard/secrets/stepguard/state-key}
