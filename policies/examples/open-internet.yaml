# yaml-language-server: $schema=../policy.schema.json
# Any public address may be called. Each credential goes to its own provider and nowhere else.
version: 1
headers:
  strip: ["x-internal-*"]
credentials:
  crm:
    type: bearer
    secret: {env: CRM_TOKEN}
    origins: ["https://api.example.com"]
  maps:
    type: api_key
    query: key
    secret: {env: MAPS_KEY}
    origins: ["https://maps.example"]
tests:
  - {name: any public host, url: "https://anything.example/", expect: allow}
  - {name: cloud metadata, url: "https://169.254.169.254/", expect: deny}
  - {name: the token stays home, url: "https://anything.example/", credential: crm, expect: deny}
