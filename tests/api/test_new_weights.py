"""`LLM.load_weights`, held to the bits of an `LLM` that started with those weights."""

import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import instep
from instep._local import worker
from instep_workers.check.models.adapters import write_adapter
from tests.support.models import save_random_model
from tests.support.pictures import asking, noise
from tests.support.vision import save_vision_model
from tests.support.weights import unloadable, weights_alone

SMALL = {"threads": 1, "cache_tokens": 2048}
OPTIONS = {"seed": 3, "temperature": 1.0, "logprobs": 0, "ignore_eos": True}
PROMPT = list(range(1000, 1040))


def bits(llm, tokens=8):
    reply = llm.generate(PROMPT, max_tokens=tokens, **OPTIONS)
    return reply.system_fingerprint, reply.choices[0].logprobs


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("new"), seed=1)


@pytest.fixture(scope="module")
def new_bits(new):
    with instep.LLM(new, **SMALL) as llm:
        return bits(llm)


@pytest.fixture(scope="module")
def llm(old):
    with instep.LLM(old, served_model_name="policy", **SMALL) as llm:
        yield llm


@pytest.mark.parametrize("room", [True, False], ids=["beside", "in its place"])
def test_a_stream_ends_on_the_old_weights_and_later_calls_get_the_new(
    old, new, new_bits, tmp_path, monkeypatch, room
):
    started, alive_at_start = [], []

    class Watched(worker.Worker):
        def __init__(self, *arguments, **more):
            alive_at_start.append(sum(each() is not None for each in started))
            super().__init__(*arguments, **more)
            started.append(weakref.ref(self))

    monkeypatch.setattr(worker, "Worker", Watched)
    if not room:
        monkeypatch.setattr(worker.LocalWorker, "_second_copy", lambda *_: None)
    with instep.LLM(old, **SMALL) as llm, ThreadPoolExecutor(1) as pool:
        old_bits, old_long = bits(llm), bits(llm, 200)
        chunks = llm.stream_generate(PROMPT, max_tokens=200, **OPTIONS)
        seen = [next(chunks)]
        loading = pool.submit(llm.load_weights, weights_alone(new, tmp_path / "step-1"))
        while not loading.done():
            assert bits(llm) in (old_bits, new_bits)
        seen += chunks
        scores = tuple(
            each for chunk in seen for choice in chunk.choices for each in choice.logprobs
        )
        assert (seen[0].system_fingerprint, scores) == old_long
        assert loading.result().system_fingerprint == new_bits[0] != old_bits[0]
        assert bits(llm) == new_bits
        assert alive_at_start == [0, room] and started[0]() is None

        with pytest.raises(
            instep.InvalidRequestError, match=r"old ones go on.*model\.norm\.weight"
        ):
            llm.load_weights(unloadable(old, tmp_path / "step-2"))
        assert bits(llm) == new_bits


def test_a_folder_may_be_written_again_and_the_models_name_goes_back(
    llm, old, new, new_bits, tmp_path
):
    first, folder = bits(llm), weights_alone(old, tmp_path / "latest")
    llm.load_weights(folder)
    assert bits(llm) == first
    shutil.copy(new / "model.safetensors", folder)
    llm.load_weights(folder)
    assert bits(llm) == new_bits
    llm.load_weights("policy")
    assert bits(llm) == first


def test_an_adapters_name_loads_or_replaces_that_adapter(llm, old, tmp_path):
    base, seen = bits(llm), set()
    for seed in (1, 2):
        loaded = llm.load_weights(write_adapter(old, tmp_path / "lora", seed), adapter="tuned")
        reply = llm.generate(PROMPT, model="tuned", max_tokens=1)
        assert (loaded.name, loaded.system_fingerprint) == ("tuned", reply.system_fingerprint)
        seen.add(reply.system_fingerprint)
    assert len(seen - {base[0]}) == 2 and bits(llm) == base
    with pytest.raises(instep.InvalidRequestError, match="Give it as adapter"):
        llm.load_weights(old, model="tuned")


def test_weights_alone_keep_the_first_models_settings_for_images(tmp_path):
    model = save_vision_model(tmp_path / "first", "gemma4", tokenizer=True)
    colours = {"do_normalize": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
    edit(model, "preprocessor_config.json", lambda settings: settings.update(colours))
    with instep.LLM(model, **SMALL) as llm:

        def seen():
            reply = llm.chat([asking(noise())], max_tokens=4, **OPTIONS)
            return reply.choices[0].logprobs, reply.system_fingerprint

        before = seen()
        llm.load_weights(weights_alone(model, tmp_path / "step-1"))
        assert seen() == before


def edit(folder, name, change):
    document = json.loads((folder / name).read_text())
    change(document)
    (folder / name).write_text(json.dumps(document))


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "not a folder"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "model.safetensors"),
        (lambda f: edit(f, "config.json", lambda c: c.update(hidden_size=7)), "hidden_size 7"),
        (lambda f: edit(f, "config.json", lambda c: c.update(model_type="qwen3")), "model_type"),
        (lambda f: edit(f, "tokenizer.json", swap_two_tokens), "is b'b' for the new weights"),
    ],
)
def test_what_is_not_this_models_weights_is_refused_by_name(llm, new, tmp_path, spoil, message):
    before, folder = bits(llm), shutil.copytree(new, tmp_path / "copy")
    spoil(folder)
    with pytest.raises(instep.InvalidRequestError, match=message):
        llm.load_weights(folder)
    assert bits(llm) == before


@pytest.mark.parametrize("source", ["", "a\0b", "x" * 2000, "owner/on-the-hub"])
def test_a_source_must_be_a_local_path(llm, source):
    with pytest.raises(instep.InvalidRequestError, match=r"source is|no folder"):
        llm.load_weights(source)
