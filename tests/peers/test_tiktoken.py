"""A tiktoken file gives the ids that tiktoken does with Kimi's pattern."""

import pytest

from instep_core.checkpoint.gguf.vocabulary import read_pipeline
from instep_core.tokenization.tokenizer import Tokenizer
from tests.peers.test_vocabularies import TEXT, published
from tests.support.tiktoken_files import ADDED, kimi_tokenizer, write_kimi_tokenizer

pytestmark = pytest.mark.peers

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDING}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def test_ids(tmp_path):
    """Llama 3's vocabulary stands in for Kimi's. It too was published as tiktoken's ranks."""
    tiktoken = pytest.importorskip("tiktoken")
    file = published("llama-bpe")
    tokens = list(map(Tokenizer(*read_pipeline(file)).token_bytes, range(128_000)))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    added = {token: i for i, token in enumerate(ADDED, len(tokens))}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
    sources = (file.path.with_suffix(".gguf.inp"), file.path.parents[1] / "src/llama-vocab.cpp")
    text = TEXT + "".join(path.read_text(encoding="utf-8") for path in sources)
    ours = kimi_tokenizer(write_kimi_tokenizer(tmp_path, tokens))
    assert ours.encode(text) == theirs.encode(text, allowed_special="all")
