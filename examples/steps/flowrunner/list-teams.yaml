# The output is the body alone, so the first team's name is output[0].name.
profile: flowrunner
parameters:
  method: GET
  url: https://api.example.com/v1/accounts/demo/teams
  headers:
    - {name: Accept, value: application/vnd.example+json}
  retry:
    on_status: [429, 5XX]
    on_network_error: true
    max_attempts: 3
    backoff: exponential_jitter
    delay_seconds: 0.1
    multiplier: 2
