"""How a model marks its reasoning, its answer and its tool calls, worked out from its template."""
