"""Loads a model's tokenizer, and encodes and decodes with it."""
