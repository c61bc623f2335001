"""Distils an Eagle3 head from a model's own answers."""
