# FlowRunner's HTTP Request block: the result is the body alone, and nothing is retried unless asked.
default_method: POST
methods: [GET, HEAD, POST, PUT, PATCH, DELETE]
repeatable_methods: [GET, HEAD, PUT, DELETE]
default_body_format: json

timeout_seconds: 30
max_timeout_seconds: 600

retry: {on_status: [], on_network_error: false}
tls_failure_is_network: true

parsing: {bad_json: text, form_and_xml: parsed, csv: text, not_text: refuse, charsets: declared}
output: body
