"""Ray actors and their supervision. Private: only the `instep` package is public."""
