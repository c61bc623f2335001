"""From text, published embedders and rerankers give sentence-transformers' results."""

from pydoc_data.topics import topics

import numpy as np
import pytest

import instep

pytestmark = pytest.mark.peers

TEXTS = [
    "A man is eating a piece of bread.",
    "",
    "  Straße, café, İstanbul and 東京 🙂\tare odd\r\nwords. ",
    topics["assert"][:400],
    topics["specialnames"][:4000],  # Longer than any of them reads.
]


@pytest.mark.parametrize(
    "repo",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_an_embedder(repo):
    from sentence_transformers import SentenceTransformer

    with instep.LLM(repo, threads=1) as llm:
        ours = llm.embed(TEXTS, truncate=True)
    theirs = SentenceTransformer(repo, device="cpu").encode(TEXTS, batch_size=1)
    print(repo, error := np.abs(ours.vectors - theirs).max())
    assert error < 1e-4
    assert ours.truncated in (1, 2)


def test_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    repo, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What does assert do?"
    with instep.LLM(repo, threads=1) as llm:
        ours = llm.rerank(query, TEXTS, truncate=True).results
    pairs = [(query, result.text) for result in ours]
    theirs = CrossEncoder(repo, device="cpu").predict(pairs)
    print(repo, error := np.abs([result.relevance_score for result in ours] - theirs).max())
    assert error < 1e-4
    assert ours[0].index == 3
