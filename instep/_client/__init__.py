"""`Client` and `AsyncClient`: the calls over gRPC."""
