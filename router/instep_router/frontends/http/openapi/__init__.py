"""Describes the HTTP API in OpenAPI 3.1, at /openapi.json."""
