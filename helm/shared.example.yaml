# A shared gateway. The Secret `stepguard` holds runner-token, billing-token and state-key.
shape: shared

gateway:
  resources:
    requests: {cpu: 600m, memory: 512Mi}

policy:
  callers:
    workflows:
      token: {file: /etc/stepguard/secrets/stepguard/runner-token}
      credentials: [billing]
  credentials:
    billing:
      type: bearer
      secret: {file: /etc/stepguard/secrets/stepguard/billing-token}
      origins: ["https://billing.example"]
  state:
    url: redis://valkey:6379/0
    key: {file: /etc/stepguard/secrets/stepguard/state-key}
