"""How pages leave a KV cache for its tiers and for other workers, and how they come back."""
