# The slash in the id stays inside one path segment.
action_id: getdialed__http__request
context:
  input: {customer: eu/17}
  last_page: {output: {body: {cursor: "a+b="}}}
parameters:
  url: https://api.example.com/v1/customers/{{ input.customer }}/invoices
  query:
    after: "{{ last_page.output.body.cursor }}"
    limit: "50"
