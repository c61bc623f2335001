"""On published vocabularies, windows give the tokens of one pass."""

import pytest

from instep_core.checkpoint.gguf.header import read_header
from instep_core.checkpoint.gguf.vocabulary import read_pipeline
from instep_core.tokenization.tokenizer import Tokenizer
from tests.core.test_long_text import check
from tests.support import llama_cpp

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "gemma-4", "qwen35"])
def test_published_vocabularies(name):
    path = llama_cpp.folder("LLAMA_CPP_SOURCE") / f"models/ggml-vocab-{name}.gguf"
    check(Tokenizer(*read_pipeline(read_header(path))), 30)
