"""Chat templates: from messages and tools to token ids."""
