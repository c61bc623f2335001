"""Llama and its close relatives."""

from tests.support.gguf_layouts.layout import Layout


class Llama(Layout, model_type="llama"):
    architecture = "llama"
    paired_rows = True


class Mistral(Llama, model_type="mistral"):
    pass
