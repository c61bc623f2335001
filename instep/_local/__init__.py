"""`LLM`: a router and a worker in this process."""
