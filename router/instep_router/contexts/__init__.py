"""Named token sequences that the cluster keeps warm."""
