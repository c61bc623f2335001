"""Finds and reads a model's files: in a folder or on the hub, as safetensors or GGUF."""
