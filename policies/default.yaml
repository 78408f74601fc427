# The policy in force when none is given: every public address may be called, and there are no credentials.
version: 1
default_action: allow
