"""LoRA adapters' file formats, and the snapshot that all of them are read into."""
