"""What `instep top` reads and draws."""
