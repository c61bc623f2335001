"""Turns the texts for an embedder or a reranker into the tokens that it was trained on."""
