"""Compares instep with llama.cpp's server through streaming HTTP: `python -m benchmarks --help`."""
