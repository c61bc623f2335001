"""Each family's GGUF settings, as the config.json of transformers."""
