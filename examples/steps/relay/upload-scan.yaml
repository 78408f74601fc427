# A form upload from the shared volume, to a receiver that drops duplicates by Idempotency-Key.
profile: relay
connection_id: erp
operation_id: scan-2291
context:
  item: {path: inbox/scan.pdf, batch: 12}
parameters:
  url: https://api.example.com/v1/documents
  body_format: multipart
  file: {path: "{{ item.path }}"}
  file_field: document
  fields:
    - {name: batch, value: "{{ item.batch }}"}
  idempotent: true
  retry: {window_seconds: 300}
