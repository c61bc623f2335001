"""Tensor and pipeline parallelism: runs one model on several processes, a shard on each."""
