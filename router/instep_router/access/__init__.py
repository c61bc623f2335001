"""Who may call a router, and how its connections are encrypted."""
