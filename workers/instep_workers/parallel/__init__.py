"""Runs one model on several processes, each with a share of its weights."""
