"""Shares traffic among the routers of a release, whose models and versions may differ."""
