"""Naming GGUF models, and what is said about a wrong or damaged one."""

import pickle
import random
import shutil
import struct

import huggingface_hub
import pytest
from huggingface_hub import constants

from instep_core.errors import ConfigError
from instep_core.model_files import resolve_model
from instep_core.tokenizer import load_tokenizer
from instep_router.text.chat import ChatTemplate, Message
from tests.support.gguf_files import TOKENS, stub_model, stub_projector


def refusal(model, **options):
    with pytest.raises(ConfigError) as caught:
        resolve_model(str(model), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def resolved(tmp_path):
    return lambda **settings: resolve_model(str(stub_model(**settings).write(tmp_path / "m.gguf")))


def test_a_file_by_any_name_or_its_folder(tmp_path):
    path = stub_model().write(tmp_path / "m.gguf")
    stub_projector().write(tmp_path / "mmproj-F16.gguf")
    (tmp_path / "config.json").write_text("not read")
    (tmp_path / "._m.gguf").write_text("not a model")
    files = resolve_model(str(tmp_path))
    assert files.location == str(path) and files.mmproj is None
    assert pickle.loads(pickle.dumps(files)) == files
    assert resolve_model(str(shutil.copy(path, tmp_path / "blob"))).config == files.config

    shutil.copy(path, tmp_path / "n.GGUF")
    assert "m.gguf, n.GGUF" in refusal(tmp_path)
    assert f"Did you mean '{path}'" in refusal(tmp_path / "mm.gguf")


def test_settings_come_from_the_file_alone(resolved):
    files = resolved(
        **{
            "general.sampling.temp": 0.7,
            "general.sampling.top_k": 20,
            ".rope.scaling.type": "yarn",
            ".rope.scaling.factor": 4.0,
            ".rope.scaling.original_context_length": 16,
            "tokenizer.ggml.fim_pre_token_id": 3,
        }
    )
    assert files.generation_config == {"temperature": 0.7, "top_k": 20, "eos_token_id": [0, 2]}
    assert files.config["rms_norm_eps"] == 1e-5
    assert files.config["rope_parameters"] == {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4,
        "original_max_position_embeddings": 16,
    }
    tokenizer = load_tokenizer(files)
    assert tokenizer.named_tokens["fim_pre_token"] == "<pre>"
    chat = ChatTemplate.load(files, tokenizer).render([Message("user", "hello<pre>")])
    assert [TOKENS[i] for i in chat.tokens] == [
        *("<|im_start|>", "hello", *"<pre>", "<|im_end|>", "<|im_start|>")
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", ["w", "o", "r", "l", "d", "12", "<think>"]),
        ("smollm", ["w", "o", "r", "l", "d", "1", "2", "<think>"]),
        ("qwen35", ["w", "o", "r", "l", "d", "1", "2", "<think>"]),
        ("lfm2", ["<|im_start|>", "world", "12", "<think>"]),
        ("tekken", ["<|im_start|>", "world", "1", "2", "<think>"]),
    ],
)
def test_the_pre_tokenizer_decides_words_and_bos(resolved, name, expected):
    tokenizer = load_tokenizer(resolved(**{"tokenizer.ggml.pre": name}))
    ids = tokenizer.encode("world12<think>")
    assert [TOKENS[i] for i in ids] == expected
    assert tokenizer.decode(ids) == "world12<think>"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", ["<s>", "▁", "a", "bc", "<0x21>", "</s>", "▁", "▁", "a"]),
        ("gemma4", ["<s>", "ab", "c", "<0x21>", "</s>", "▁", "a"]),
    ],
)
def test_sentencepiece_by_scores_and_by_merges(resolved, kind, expected):
    pieces = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "c", "ab", "bc"]
    settings = {
        "model": kind,
        "tokens": pieces,
        "token_type": [2, 3, 3, 6] + [1] * 6,
        "scores": [0.0] * 8 + [-2.0, -1.0],
        "merges": ["a b", "b c"],
    }
    tokenizer = load_tokenizer(resolved(**{f"tokenizer.ggml.{k}": v for k, v in settings.items()}))
    assert [pieces[i] for i in tokenizer.encode("abc!</s> a")] == expected
    assert tokenizer.decode(tokenizer.encode(" abc!")) == " abc!"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"architecture": "clip"}, "is a vision projector"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({".expert_count": 8}, "Mixtral"),
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5'"),
        ({"tokenizer.ggml.eos_token_id": 999}, "end token 999"),
        ({"tokenizer.ggml.tokens": [*TOKENS, "more"]}, "embeddings for"),
        ({".block_count": 2**30}, "2 tensors for 1073741824 layers"),
        ({".context_length": None}, "no setting llama.context_length"),
        ({".context_length": "long"}, "llama.context_length is of type str"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, settings, expected):
    assert expected in refusal(stub_model(**settings).write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
        (lambda data: b"GGUF\x01\0\0\0" + data[8:], "version 1"),
        (lambda data: b"GGUF\0\0\0\x03" + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "limit is 65536"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "its header needs"),
        (lambda data: data[:-1], "its tensors need"),
    ],
)
def test_damage_is_named(tmp_path, damage, expected):
    path = stub_model().write(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(path)
    assert expected in message and str(path) in message


def test_no_cut_or_changed_byte_gives_any_other_error(tmp_path):
    path = stub_model().write(tmp_path / "m.gguf")
    data = path.read_bytes()
    header = resolve_model(str(path)).gguf.tensors["token_embd.weight"].offset
    for length in range(0, len(data), 37):
        path.write_bytes(data[:length])
        refusal(path)
    chance, refused = random.Random(0), 0
    for at in range(0, header, 7):
        path.write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        try:
            load_tokenizer(resolve_model(str(path)))
        except ConfigError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > header / 25


def test_splits(tmp_path):
    stub_model().write(tmp_path / "m.gguf", split_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    for name in (first, second, tmp_path):
        files = resolve_model(str(name))
        assert files.location == str(first) and len(files.gguf.tensors) == 2
    assert "split 1 of 2" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(first, second)
    assert f"{second} holds split 1 of 2" in refusal(first)
    second.unlink()
    assert f"{second} is missing" in refusal(first)


def test_a_projector_brings_the_image_settings(tmp_path):
    stub_model().write(tmp_path / "m.gguf")
    projector = stub_projector().write(tmp_path / "mmproj-F16.gguf")
    files = resolve_model(str(tmp_path), mmproj=str(tmp_path))
    assert files.mmproj == str(projector)
    assert files.config["image_token_id"] == TOKENS.index("<image>")
    assert files.config["text_config"]["hidden_size"] == 8
    assert files.preprocessor_config["image_std"] == [0.25] * 3
    assert files.preprocessor_config["max_image_size"] == {"longest_edge": 8}


@pytest.mark.parametrize(
    ("projector", "expected"),
    [
        (stub_projector(**{".vision.projection_dim": 16}), "width 16, and the model takes 8"),
        (stub_projector(**{".projector_type": "gemma4v"}), "belongs to another model"),
        (stub_projector(**{".projector_type": "pixtral"}), "projector type 'pixtral'"),
        (stub_model(), "not a vision projector"),
    ],
)
def test_a_wrong_projector(tmp_path, projector, expected):
    model = stub_model().write(tmp_path / "m.gguf")
    assert expected in refusal(model, mmproj=str(projector.write(tmp_path / "p.gguf")))


def test_a_projector_needs_a_gguf_model(tmp_path):
    assert "--mmproj is for GGUF models" in refusal(tmp_path, mmproj="p.gguf")


class Hub:
    """A repository in one folder, which fills a cache of the real layout in another."""

    def __init__(self, folder):
        self.remote, self.cache = folder / "remote", folder / "models--owner--repo"
        self.listings, self.fetched = 0, []
        (self.remote / "Q4_K_M").mkdir(parents=True)
        stub_model().write(self.remote / "Q4_K_M/m-Q4_K_M.gguf", split_tensors=1)
        for name in ("m-UD-Q4_K_M", "m.q8_0", "m-BF16", "m-F16", "m-small-F16"):
            stub_model().write(self.remote / f"{name}.gguf")
        stub_projector().write(self.remote / "mmproj-m-Q8_0.gguf")

    def list_repo_files(self, repo, revision):
        self.listings += 1
        return [path.relative_to(self.remote).as_posix() for path in self.remote.rglob("*.gguf")]

    def hf_hub_download(self, repo, name, revision):
        path = self.cache / "snapshots" / ("c" * 40) / name
        for folder in (path.parent, self.cache / "refs", self.cache / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.cache / "refs/main").write_text("c" * 40)
        if not path.exists():
            self.fetched.append(name)
            blob = self.cache / "blobs" / str(len(self.fetched))
            path.symlink_to(shutil.copy(self.remote / name, blob))
        return str(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = Hub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", fake.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


def test_only_the_named_quantisation_is_fetched_and_only_once(hub):
    resolve_model("owner/repo:UD-Q4_K_M")
    files = resolve_model("owner/repo:q4_k_m")
    splits = [f"Q4_K_M/m-Q4_K_M-0000{i}-of-00002.gguf" for i in (1, 2)]
    assert hub.fetched == ["m-UD-Q4_K_M.gguf", *splits]
    assert resolve_model("owner/repo:q4_k_m") == files and hub.listings == 2
    assert resolve_model(files.location).gguf == files.gguf

    files.gguf.tensors["output_norm.weight"].path.unlink()
    assert resolve_model("owner/repo:q4_k_m") == files and hub.fetched[3:] == splits[1:]


def test_a_model_and_its_projector_may_share_a_tag(hub):
    resolve_model("owner/repo:Q8_0", mmproj="owner/repo:Q8_0")
    assert hub.fetched == ["m.q8_0.gguf", "mmproj-m-Q8_0.gguf"]


@pytest.mark.parametrize(("repo", "revision"), [("owner/repo", "v1"), ("owner/other", None)])
def test_a_projector_takes_the_revision_only_in_its_models_repository(
    hub, monkeypatch, repo, revision
):
    asked = []

    def download(repo, name, revision):
        asked.append(revision)
        return hub.hf_hub_download(repo, name, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    resolve_model("owner/repo:Q8_0", "v1", mmproj=f"{repo}:Q8_0")
    assert asked == ["v1", revision]


def test_an_unknown_or_ambiguous_tag_lists_the_choices(hub):
    everything = "Q4_K_M, BF16, m-F16.gguf, UD-Q4_K_M, m-small-F16.gguf, Q8_0,"
    assert everything in refusal("owner/repo:Q4_K")
    assert everything in refusal("owner/repo")
    assert "among m-F16.gguf, m-small-F16.gguf," in refusal("owner/repo:F16")
    assert hub.fetched == []
    assert resolve_model("owner/repo:m-small-F16.gguf").location.endswith("m-small-F16.gguf")
