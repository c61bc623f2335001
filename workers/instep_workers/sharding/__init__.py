"""How a model is divided among tensor-parallel and pipeline-parallel ranks."""
