"""Loads any OpenAI-compatible server. `instep bench` and the benchmarks share it."""
