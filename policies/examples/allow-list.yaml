# yaml-language-server: $schema=../policy.schema.json
# Only what is listed may be called. While rolling this out, add `observe: true` to audit denials without enforcing them.
version: 1
default_action: deny
network:
  private_exceptions:
    - {host: "*.erp.example", cidr: 10.40.8.0/22, ports: [443]}
credentials:
  crm:
    type: bearer
    secret: {env: CRM_TOKEN}
    origins: ["https://api.example.com"]
rules:
  - {name: keep-records, action: deny, methods: [DELETE], hosts: [api.example.com]}
  - {name: crm, action: allow, hosts: [api.example.com], ports: [443], paths: ["/v2/*"], rate: {per_second: 10, burst: 20}}
  - {name: erp-reads, action: allow, hosts: ["*.erp.example"], methods: [GET, HEAD]}
tests:
  - {url: "https://api.example.com/v2/contacts", credential: crm, expect: allow, rule: crm}
  - {url: "https://api.example.com/v2/contacts/7", method: DELETE, expect: deny, rule: keep-records}
  - {name: no way out of /v2, url: "https://api.example.com/v2/%2e%2e/admin", expect: deny}
  - {url: "https://eu.erp.example/orders", method: POST, expect: deny}
  - {url: "https://elsewhere.example/", expect: deny}
