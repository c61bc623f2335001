"""The model's output: grammars that constrain it, and its detokenizing and parsing."""
