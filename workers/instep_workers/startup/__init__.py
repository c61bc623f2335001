"""Builds an engine: loads the model, profiles its memory and sizes the cache."""
