"""The gRPC front: the services of `instep.v1`, with standard health and reflection."""
