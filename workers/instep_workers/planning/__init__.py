"""Tells whether a model fits some GPUs, by running its real code on meta tensors."""
