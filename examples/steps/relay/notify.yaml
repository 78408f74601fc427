# With no method and no format: a POST of plain text.
profile: relay
context:
  item: {name: scan.pdf}
parameters:
  url: https://api.example.com/v1/notices
  body: "{{ item.name }} has arrived"
