"""Routers, workers and the context store as Ray actors, and the links between them."""
