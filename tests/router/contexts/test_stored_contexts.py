"""The stored format."""

import asyncio
from pathlib import Path

import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConflictError
from instep_core.messages import ImageSpan
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.catalog import Catalog
from instep_router.config import RouterConfig
from instep_router.contexts import format
from instep_router.contexts.context import StoredContext, TurnSpan
from instep_router.contexts.models import ContextModels
from instep_router.router import Router
from tests.support.fake_worker import MODEL

# Written once for each version, and never again: such bytes are in people's stores.
GOLDEN = (Path(__file__).parent / "context-v1.bin").read_bytes()
SAMPLE = StoredContext(
    tokens=(1, 4093, 198, 49151, 49151, 2, 198, 1, 520),
    message_ends=(6,),
    images=(
        ImageSpan(start=3, length=2, width=2, height=1, pixels=b"\0\n\xff123", digest=b"\xab" * 16),
    ),
    turns=(TurnSpan(0, 7, "user"), TurnSpan(7, 9, "opening")),
    cache_salt="tenant\né",
)


@pytest.fixture(scope="module")
def vocabulary():
    return format.vocabulary_digest(load_tokenizer(resolve_model(MODEL)))


def test_the_first_version_still_opens(vocabulary):
    assert format.load("old", GOLDEN) == (vocabulary, SAMPLE)


def test_what_is_written_is_read(vocabulary):
    for context in (SAMPLE, StoredContext(), StoredContext(model="a", adapter="b")):
        assert format.load("new", format.dump(context, vocabulary)) == (vocabulary, context)


def test_a_newer_version_is_refused():
    with pytest.raises(ConflictError, match=r"'next' has format version 2.*up to version 1"):
        format.load("next", GOLDEN.replace(b"context/1", b"context/2"))


def test_another_tokenizer_is_refused():
    models = ContextModels(Catalog(Router(RouterConfig(model=MODEL), resolve_model(MODEL))))
    assert asyncio.run(models.load("own", GOLDEN)) == SAMPLE
    with pytest.raises(ConflictError, match="another model's tokenizer"):
        asyncio.run(models.load("foreign", format.dump(SAMPLE, "0" * 64)))


def test_cut_or_padded_data_is_refused():
    for data in (*(GOLDEN[:end] for end in range(len(GOLDEN))), GOLDEN + b"\0"):
        with pytest.raises(ConflictError, match="is damaged"):
            format.load("cut", data)
