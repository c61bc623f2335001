"""Incremental parsers that split text into reasoning, content and tool calls."""
