"""The gRPC frontend: the services of `instep.v1`, with standard health and reflection."""
