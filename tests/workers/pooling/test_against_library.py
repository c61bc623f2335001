"""Vectors and scores are within 1e-4 of sentence-transformers'."""

import pytest
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from instep_workers.check.models.pooling import POOLING_MODELS, pooled_by, save_pooling_model
from tests.support.pooling import TEXTS, cosines, embeddings, logits, pooling_engine, results_like

RERANKERS = [name for name in POOLING_MODELS if name.endswith(("reranker", "classifier"))]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def assert_close(ours, theirs):
    assert theirs.std(0).max() > 1e-2  # Different texts have different results.
    assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in POOLING_MODELS if name not in RERANKERS])
def test_random_embedders(pooling_model, name):
    assert_close(*embeddings(pooling_model(name)))


@pytest.mark.parametrize("name", RERANKERS)
def test_random_rerankers(pooling_model, name):
    assert_close(*logits(pooling_model(name)))


def test_mpnets_classifier(tmp_path):
    assert_close(*logits(save_pooling_model(tmp_path, "mpnet", modules=[])))


@pytest.mark.parametrize(
    ("name", "modes"), [("bert", MODES), ("bert", ("cls",)), ("qwen3-embedder", MODES)]
)
def test_a_prompt_that_is_not_pooled(tmp_path, name, modes):
    model = save_pooling_model(tmp_path, name, [pooled_by(*modes, include_prompt=False)])
    assert_close(*embeddings(model, prompt="query: "))


@pytest.mark.parametrize("family", ["roberta", "camembert"])
def test_the_families_of_xlm_robertas_shape(tmp_path, family):
    assert_close(*embeddings(save_pooling_model(tmp_path, "xlm-roberta", model_type=family)))


def test_a_decoder_with_sliding_windows(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    assert_close(*embeddings(save_pooling_model(tmp_path, "qwen3-embedder", **windows)))


def test_a_pretraining_checkpoint_with_tensorflows_names(tmp_path):
    path = save_pooling_model(tmp_path, "bert") / "model.safetensors"
    ours, _ = embeddings(tmp_path)
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(path).items()
    }
    save_file({**tensors, "cls.predictions.bias": tensors["bert.pooler.dense.bias"] + 1}, path)
    found, theirs = embeddings(tmp_path)
    assert found.tobytes() == ours.tobytes()
    assert_close(found, theirs)


@pytest.mark.parametrize(
    "model",
    [
        MINILM,
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.peers),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.peers),
    ],
)
def test_published_embedders(model):
    library = SentenceTransformer(model, device="cpu")
    theirs = library.encode(list(TEXTS))

    def ours(**precision):
        return results_like(library, pooling_engine(model, **precision), TEXTS)

    assert_close(ours(), theirs)
    assert cosines(ours(dtype="bfloat16"), theirs).min() > 0.9999
    # A mean over more tokens averages more of the rounding away.
    floors = [0.999 if " " in text else 0.998 for text in TEXTS]
    assert (cosines(ours(quantize="q8_0"), theirs) > floors).all()


def test_a_published_reranker():
    assert_close(*logits("cross-encoder/ms-marco-MiniLM-L6-v2"))
