"""`instep serve` and `instep node`."""
