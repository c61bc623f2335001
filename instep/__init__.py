"""An LLM serving cluster where the same request and seed give the same bits."""

__version__ = "0.1.0"
