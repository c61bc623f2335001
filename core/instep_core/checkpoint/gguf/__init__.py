"""Reads from a GGUF file all that a folder of safetensors keeps in its side files."""
