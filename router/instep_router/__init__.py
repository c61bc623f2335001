"""HTTP and gRPC frontends and routing. Private: only the `instep` package is public."""
