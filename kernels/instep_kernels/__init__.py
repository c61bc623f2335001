"""One set of ops, several back ends. Private: only the `instep` package is public."""
