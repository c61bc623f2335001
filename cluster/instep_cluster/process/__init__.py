"""Signals, threads and diagnostics that every process of a cluster needs."""
