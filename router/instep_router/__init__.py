"""HTTP and gRPC fronts and routing. Private: only the `instep` package is public."""
