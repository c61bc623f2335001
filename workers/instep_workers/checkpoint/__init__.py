"""Reads tensors from safetensors and GGUF files, under the names that transformers uses."""
