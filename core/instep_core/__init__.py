"""What router and workers share. Private: only the `instep` package is public."""
