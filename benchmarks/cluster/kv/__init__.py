"""What the KV cache's tiers, transfer between workers and prefill workers gain and cost."""
