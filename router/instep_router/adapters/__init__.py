"""LoRA adapters as a router knows them: by name, and as snapshots that it hands to workers."""
