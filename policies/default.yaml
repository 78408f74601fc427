# Used when no policy is given. It allows any public address and has no credentials.
version: 1
default_action: allow
