"""The engine of one model replica. Private: only the `instep` package is public."""
