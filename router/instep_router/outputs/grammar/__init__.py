"""llguidance grammars for structured output and tool calls."""
