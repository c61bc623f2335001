"""Embeddings and reranking, as the clients of OpenAI, vLLM, Cohere and Jina ask for them."""
