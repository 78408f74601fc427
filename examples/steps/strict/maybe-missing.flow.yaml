# A 404 is an answer here, not a failure. The engine posts the task and judges the condition itself.
step_id: check
tasks:
  - task_id: get_customer
    task_name: See whether the customer exists
    platform_id: getdialed
    service_id: getdialed__http
    action_id: getdialed__http__request
    connection_id: crm
    context:
      input: {customer: 18}
    parameters:
      method: GET
      url: https://api.example.com/v1/customers/{{ input.customer }}
      fail_on_error_status: false
exit_conditions:
  - condition: "{{ check.output.status }} == 404"
    action: skip_next_step
    reason: The customer is unknown
