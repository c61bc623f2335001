"""Continuous batching: schedule a step, run it, sample, commit."""
