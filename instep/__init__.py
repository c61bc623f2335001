"""An LLM serving cluster where the same request and seed give the same bits."""
