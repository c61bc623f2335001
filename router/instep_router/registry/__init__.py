"""State on which all routers of a model agree: a document, and the files that it names."""
