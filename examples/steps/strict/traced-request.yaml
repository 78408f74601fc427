# No connection_id, so no credential. Header values may hold templates; names may not.
action_id: getdialed__http__request
context:
  input: {trace: t-4711}
parameters:
  url: https://api.example.com/v1/customers
  headers:
    Accept: application/json
    X-Trace: "{{ input.trace }}"
