"""The routes under /v1/contexts."""
