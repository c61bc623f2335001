"""A worker's side of its links to routers: commands in, reports out."""
