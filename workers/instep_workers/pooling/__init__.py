"""Embedders and rerankers: models that read each text in one step and generate nothing."""
