"""Checks on input, and what keeps large work from holding up the event loop."""
