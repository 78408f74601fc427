# A read keeps the profile's retries. On a 404 the step fails, and output still holds the answer.
profile: expedify
parameters:
  url: https://api.example.com/v1/rates/EUR
  auth_type: none
