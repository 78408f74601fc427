# The credentials and the files root that the steps beside this file use:
#   stepguard validate --policy examples/steps/policy.yaml examples/steps/*/*
version: 1
credentials:
  crm: {type: bearer, secret: {env: CRM_TOKEN}, origins: ["https://api.example.com"]}
  erp: {type: basic, username: robot, password: {env: ERP_PASSWORD}, origins: ["https://api.example.com"]}
files: {root: /data}
