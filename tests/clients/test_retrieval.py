"""LangChain and Cohere's client, against one `instep serve` with three published models."""

import runpy
import sys
from pathlib import Path

import cohere
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NOTES = ["Sourdough needs a day to rise.", "The last ferry leaves at 9 pm."]


def embedder(server, **options):
    return OpenAIEmbeddings(model=EMBEDDER, base_url=f"{server.url}/v1", api_key="x", **options)


def test_the_example_embeds_reranks_and_chats(several, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["retrieval", several.url])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/retrieval.py"), run_name="__main__")
    found, rest = capsys.readouterr().out.split("Best: ")
    best, answer = rest.split("\nAnswer: ")

    assert found.count("island") == 3
    assert best == "The last ferry to the island leaves at 9 pm."
    assert "9" in answer


def test_langchains_default_token_ids_are_refused(several, monkeypatch):
    # OpenAI's vocabulary would be downloaded. This one's ids are all within the model's.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embedder(several).embed_documents(NOTES)


def test_coheres_clients(several):
    expected = embedder(several, check_embedding_ctx_length=False).embed_documents(NOTES)
    first, second = (kind("x", base_url=several.url) for kind in (cohere.Client, cohere.ClientV2))
    asked = {"model": EMBEDDER, "texts": NOTES, "input_type": "search_document"}
    assert first.embed(**asked).embeddings == expected
    assert second.embed(**asked, embedding_types=["float"]).embeddings.float_ == expected

    asked = {"model": RERANKER, "query": "When is the boat?", "documents": NOTES, "top_n": 1}
    [best] = first.rerank(**asked, return_documents=True).results
    assert (best.index, best.document.text) == (1, NOTES[1])
    assert second.rerank(**asked).results[0].relevance_score == best.relevance_score
