# The provider honours Idempotency-Key, so this POST may be repeated. Every attempt carries the same key.
connection_id: crm
operation_id: order-1042
step_id: charge
parameters:
  method: POST
  url: https://api.example.com/v1/charges
  body_format: form
  body: {amount: 1999, metadata: {order: 1042}}
  idempotent: true
  idempotency_key_header: Idempotency-Key
