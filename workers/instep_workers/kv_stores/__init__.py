"""The tiers below a device's KV cache: stores of blocks in host memory and on disk."""
