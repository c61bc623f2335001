"""This machine's devices, cores and memory."""
