"""What a reply may be (grammars), and what it turned out to be (reasoning, text, tool calls)."""
