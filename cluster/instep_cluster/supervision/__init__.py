"""Places, watches, replaces, drains and scales the actors."""
