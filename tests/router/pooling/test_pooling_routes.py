"""Embeddings and reranking over HTTP, gRPC and `instep.Client`, on real workers."""

import asyncio
import base64
import json

import numpy as np
import openai
import pytest

import instep
from instep._cli.batch.batch_file import read_lines
from tests.support.fake_worker import FakeWorker, serve
from tests.support.pooling import TEXTS
from tests.support.router_client import RouterClient

TEXTS = list(TEXTS)
LONG = "abcdefgh " * 50
CLS, SEP = 0, 2


def embed(client, texts=TEXTS, **options):
    reply = client.post("/v1/embeddings", json={"input": texts, **options})
    assert reply.status_code == 200, reply.text
    return [each["embedding"] for each in reply.json()["data"]]


def rerank(client, path="/v1/rerank", **options):
    reply = client.post(path, json={"query": "bread", "documents": TEXTS, **options})
    assert reply.status_code == 200, reply.text
    return reply.json()["results"]


def test_the_openai_client_gets_the_same_bits_in_both_encodings(embedder):
    create = embedder.openai.embeddings.create
    packed = create(model="small", input=TEXTS)
    floats = create(model="small", input=TEXTS, encoding_format="float")

    assert [each.index for each in packed.data] == list(range(len(TEXTS)))
    assert [each.embedding for each in packed.data] == [each.embedding for each in floats.data]
    tokens = [embedder.post("/tokenize", json={"prompt": text}).json() for text in TEXTS[:3]]
    assert create(model="small", input=TEXTS[:3]).usage.total_tokens == sum(
        each["count"] for each in tokens
    )
    listed = embedder.openai.models.retrieve("small")
    assert (packed.system_fingerprint, 320) == (listed.system_fingerprint, listed.max_model_len)
    assert listed.task == "embed"


def test_a_vector_does_not_depend_on_its_request(embedder):
    for options in ({}, {"dimensions": 17}):
        alone = [embed(embedder, text, **options)[0] for text in TEXTS]
        assert embed(embedder, TEXTS * 12, **options) == alone * 12  # More than one job holds.
        assert len(set(map(tuple, alone))) == len(TEXTS)


def test_fewer_dimensions_are_normalized_again(embedder):
    whole, short = np.array(embed(embedder))[:, :8], np.array(embed(embedder, dimensions=8))
    np.testing.assert_allclose(short, whole / np.linalg.norm(whole, axis=1)[:, None], atol=1e-7)


def test_token_ids_give_the_vector_of_their_text(embedder):
    ids = embedder.post("/tokenize", json={"prompt": "a man"}).json()["tokens"]
    expected = embed(embedder, "a man")

    assert embed(embedder, ids) == embed(embedder, [ids]) == expected
    assert embed(embedder, [ids[1:-1]], add_special_tokens=True) == expected
    assert embed(embedder, [ids[1:-1]], add_special_tokens=False) != expected


def test_another_tokenizers_ids_are_refused(embedder):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embedder.openai.embeddings.create(model="small", input=[[32, 40, 13]])


def test_a_special_tokens_spelling_stays_text(embedder):
    assert embed(embedder, "a [SEP] b") == embed(embedder, "a [ sep ] b")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate": True}, "abcdefgh " * 39 + "abcdef"),
        ({"truncate_prompt_tokens": -1}, "abcdefgh " * 39 + "abcdef"),
        ({"truncate_prompt_tokens": 10}, "abcdefgh"),
        (
            {
                "truncate_prompt_tokens": 10,
                "truncation_side": "left",
                "input": LONG + "a b c d e f g h",
            },
            "a b c d e f g h",
        ),
        ({"truncate_prompt_tokens": 11, "truncate": "START", "prompt": "q "}, "q abcdefgh"),
    ],
)
def test_a_text_is_cut_only_on_request(embedder, options, kept):
    before = embedder.metric("truncated_texts_total", model="small")
    reply = embedder.post("/v1/embeddings", json={"input": LONG} | options).json()

    assert [reply["data"][0]["embedding"]] == embed(embedder, kept)
    assert (
        reply["truncated"] == embedder.metric("truncated_texts_total", model="small") - before == 1
    )


def test_jinas_and_coheres_spellings(embedder):
    expected = embed(embedder, dimensions=8)
    jina = {"task": "retrieval.query", "normalized": True, "embedding_type": "float"}
    assert embed(embedder, [{"text": text} for text in TEXTS], dimensions=8, **jina) == expected

    cohere = {"texts": TEXTS, "input_type": "search_document", "output_dimension": 8}
    assert embedder.post("/v1/embed", json=cohere).json()["embeddings"] == expected
    both = embedder.post("/v2/embed", json=cohere | {"embedding_types": ["float", "base64"]})
    floats, packed = both.json()["embeddings"].values()
    assert (
        floats == [np.frombuffer(base64.b64decode(p), "<f4").tolist() for p in packed] == expected
    )


def test_a_ranking_is_sorted_and_does_not_depend_on_its_request(reranker):
    results = rerank(reranker, top_n=0)
    scores = [result["relevance_score"] for result in results]

    assert scores == sorted(set(scores), reverse=True)
    for result in results:
        text = TEXTS[result["index"]]
        assert rerank(reranker, documents=[{"text": text}]) == [result | {"index": 0}]
        assert result["document"] == {"text": text}
    assert rerank(reranker, "/v2/rerank", top_n=2) == rerank(reranker, "/rerank")[:2] == results[:2]
    assert "document" not in rerank(reranker, return_documents=False)[0]
    logits = np.array([each["relevance_score"] for each in rerank(reranker, use_activation=False)])
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), rtol=1e-12)


def test_coheres_limit_cuts_each_document(reranker):
    cut = rerank(reranker, documents=[LONG], max_tokens_per_doc=8, return_documents=False)
    assert cut == rerank(reranker, documents=["abcdefgh"], return_documents=False)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (
            {"input": ["a", LONG]},
            "input[1]",
            "402 tokens; the limit is 320. Split it, or set truncate",
        ),
        ({"input": []}, "input", "empty"),
        ({"input": [[]], "add_special_tokens": False}, "input[0]", "empty"),
        ({"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ({"input": ["a", [CLS, SEP]]}, "input[1]", "expected text"),
        ({"input": [[CLS, SEP], "a"]}, "input[1]", "expected token ids"),
        ({"input": [CLS, 2**70, SEP]}, "input[0]", "outside the vocabulary"),
        ({"input": [1.5]}, "input", "expected a string, token ids"),
        ({"input": [{"image": "x"}]}, "input", "has no text"),
        ({"input": "a\ud800"}, "input[0]", "surrogate"),
        ({"input": None}, "input", "required"),
        ({"dimensions": 73}, "dimensions", "from 1 to 72"),
        ({"dimensions": 0}, "dimensions", "from 1 to 72"),
        ({"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"normalize": False}, "normalize", "last module"),
        ({"prompt_name": "query"}, "prompt_name", "prompts are: none"),
        ({"prompt": "a", "instruction": "b"}, "instruction", "another name"),
        ({"prompt": "a", "input": [CLS, SEP]}, "prompt", "not token ids"),
        ({"prompt": LONG, "truncate": True}, "input[0]", "would leave none of it"),
        ({"truncate": "middle"}, "truncate", "expected true, false"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "expected a length"),
        ({"task": "poetry"}, "input_type", "search_query"),
        ({"late_chunking": True}, "late_chunking", "not supported"),
    ],
)
def test_bad_input_is_named(embedder, body, param, words):
    reply = embedder.post("/v1/embeddings", content=json.dumps({"input": "a"} | body))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"documents": ["a", LONG]}, 400, "documents[1] comes to 404 tokens with the query"),
        ({"documents": []}, 400, "empty"),
        ({"top_n": -1}, 400, "top_n"),
        ({"rank_fields": ["title"]}, 400, "not supported"),
        ({"query": LONG, "documents": [""] * 2000, "truncate": True}, 413, "the limit is 524288"),
        ({"system_fingerprint": "fp_0"}, 409, "same bits"),
        ({"model": "other"}, 404, "not served"),
    ],
)
def test_a_bad_ranking_is_refused(reranker, body, status, words):
    reply = reranker.post("/v1/rerank", json={"query": "a", "documents": ["b"]} | body)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def test_a_call_for_another_kind_of_model_says_so(embedder, reranker):
    hello = [{"role": "user", "content": "Hello"}]
    calls = {
        "/v1/chat/completions": {"messages": hello},
        "/v1/completions": {"prompt": "a"},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"messages": hello, "max_tokens": 1},
        "/completion": {"prompt": "a"},
        "/infill": {"input_prefix": "a", "input_suffix": "b"},
        "/v1/contexts": {},
        "/v1/embeddings": {"input": "a"},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
    }

    def check(client, words, paths):
        for path in paths:
            reply = client.post(path, json=calls[path])
            assert (reply.status_code, words in reply.text) == (400, True), (path, reply.text)

    check(embedder, "is an embedding model", calls.keys() - {"/v1/embeddings"})
    check(reranker, "is a reranker", calls.keys() - {"/v1/rerank"})
    with serve(FakeWorker()) as served, RouterClient(served) as chatty:
        check(chatty, "generates text", ["/v1/embeddings", "/v1/rerank"])


def test_the_clients_give_the_bits_of_http(embedder, reranker):
    expected = embed(embedder, dimensions=8)
    with instep.Client(embedder.served.grpc_target) as client:
        result = client.embed(TEXTS, dimensions=8)
        assert result.vectors.tolist() == expected
        ids = np.array(client.tokenize(TEXTS[0]))
        assert client.embed(ids, dimensions=8).vectors.tolist() == expected[:1]
        assert result.system_fingerprint == client.info().system_fingerprint

    async def ranked():
        async with instep.AsyncClient(reranker.served.grpc_target) as client:
            return await client.rerank("bread", TEXTS, top_n=3)

    assert [(r.index, r.relevance_score, r.text) for r in asyncio.run(ranked()).results] == [
        (r["index"], r["relevance_score"], r["document"]["text"]) for r in rerank(reranker, top_n=3)
    ]


def test_python_takes_more_texts_than_one_request_does(embedder, reranker):
    words = [str(number) for number in range(2100)]
    with instep.Client(embedder.served.grpc_target) as client:
        result = client.embed(iter(words))
        assert result.vectors[::100].tolist() == embed(embedder, words[::100])
        assert result.prompt_tokens == sum(len(word) + 2 for word in words)
        with pytest.raises(instep.ContextLengthError, match=r"^texts\[600\] ") as caught:
            client.embed([*words[:600], LONG])
        assert caught.value.field == "texts[600]"
        assert client.embed([*words[:600], LONG], truncate=True).truncated == 1
    with instep.Client(reranker.served.grpc_target) as client:
        best = client.rerank("bread", words[:600], top_n=20).results
    expected = rerank(reranker, documents=words[:600], top_n=20)
    assert [result.index for result in best] == [result["index"] for result in expected]


@pytest.mark.parametrize(
    ("texts", "options", "field"),
    [
        ([], {}, "texts"),
        (None, {}, "texts"),
        (["a", None], {}, "texts[1]"),
        ([[CLS, SEP], "a"], {}, "texts[1]"),
        ("a", {"truncate": "left"}, "truncate"),
        ("a", {"dimensions": "8"}, "dimensions"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"prompt_name": "query"}, "prompt_name"),
    ],
)
def test_python_names_a_mistake(embedder, texts, options, field):
    with (
        instep.Client(embedder.served.grpc_target) as client,
        pytest.raises(instep.InvalidRequestError) as caught,
    ):
        client.embed(texts, **options)
    assert caught.value.field == field


def test_a_batch_file_may_embed_and_rerank(tmp_path):
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}},
        {"url": "/v1/rerank", "body": {"query": "a", "documents": ["b"]}},
        {"query": "a", "documents": ["b"], "prompt": "q: "},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    with (tmp_path / "in").open("rb") as file:
        routes = [line.route for line in read_lines(file, 1000)]
    assert routes == ["/v1/embeddings", "/v1/rerank", "/v1/rerank"]
