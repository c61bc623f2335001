"""The HTTP and gRPC servers, which turn their protocols into the one request type."""
