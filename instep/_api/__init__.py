"""The calls and results that `LLM` and the clients share."""
