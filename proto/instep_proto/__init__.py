"""The gRPC protocol and its generated code."""
