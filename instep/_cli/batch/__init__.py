"""`instep run`: answers a file of requests without a server."""
