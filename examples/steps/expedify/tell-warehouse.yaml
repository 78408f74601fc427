# The token stays in the gateway, and a quotation mark in the note cannot break the JSON.
profile: expedify
connection_id: crm
context:
  deal: {id: 88, note: Leave it at "dock 2"}
parameters:
  method: POST
  url: https://api.example.com/v1/shipments
  auth_type: bearer
  body_content_type: json
  body: '{"deal": {{ deal.id }}, "note": "{{ deal.note }}"}'
  timeout: 10
  max_retries: 0
  output_mapping: {shipment: result.shipment.id}
  success_when: status == 'accepted'
