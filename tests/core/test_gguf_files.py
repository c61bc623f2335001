"""Naming GGUF models, and what is said about a wrong or damaged one."""

import pickle
import random
import re
import shutil
import struct
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from instep_core.checkpoint.draft_files import resolve_draft
from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.requests.defaults import SUPPRESSED
from instep_router.requests.sampling import model_defaults
from instep_router.types.messages import Message
from tests.support.gguf_files import TOKENS, Contents, stub_model, stub_projector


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


def with_tokens(tmp_path, types):
    """The spellings of the end tokens, of a model that also has the tokens in `types`."""
    model = stub_model()
    tokens = model.settings["tokenizer.ggml.tokens"] = [*TOKENS, *types]
    key = "tokenizer.ggml.token_type"
    model.settings[key] = [*model.settings[key], *types.values()]
    model.tensors["token_embd.weight"] = np.zeros((len(tokens), 8))
    tokenizer = load_tokenizer(resolve_model(str(model.write(tmp_path / "m.gguf"))))
    return {tokens[i] for i in tokenizer.end_token_ids} - set(TOKENS)


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ({"</s>": 3}, {"</s>"}),  # Nemotron 3
        ({"</s>": 4}, {"</s>"}),  # Phi-3
        ({"</s>": 1}, set()),  # Qwen
        ({"</s>": 3, "<|tool_response>": 4}, {"<|tool_response>"}),  # Gemma 4
        ({"<｜end▁of▁sentence｜>": 3, "<EOT>": 4}, {"<｜end▁of▁sentence｜>", "<EOT>"}),
        (
            {"<|file_sep|>": 4, "<|fim_pad|>": 3, "<|fim_prefix|>": 3},
            {"<|file_sep|>", "<|fim_pad|>"},
        ),
        ({"<|end|>": 3}, {"<|end|>"}),
        ({"<|end|>": 3, "<|call|>": 3, "<|return|>": 3}, {"<|call|>", "<|return|>"}),
    ],
)
def test_end_tokens_are_known_by_their_spelling(tmp_path, types, expected):
    assert with_tokens(tmp_path, types) == expected


def test_suppressed_tokens_and_sampling_mean_what_they_do_to_llama_cpp(resolved):
    sampling = {"temp": -1.0, "top_k": -5, "top_p": 1.5, "penalty_repeat": 1.1, "penalty_last_n": 0}
    settings = {f"general.sampling.{key}": value for key, value in sampling.items()}
    files = resolved(**settings, **{"tokenizer.ggml.suppress_tokens": [7, -1, 4, len(TOKENS)]})
    assert files.generation_config == {
        "temperature": 0,
        "top_k": 0,
        "top_p": 1,
        "suppress_tokens": [7, 4],
        "eos_token_id": [0, 2],
    }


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
        ({"tokenizer.ggml.pre": "chameleon"}, "pre-tokenizer 'chameleon'"),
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


def stub_head(architecture, width=8, **settings):
    head = stub_model(architecture, **{".target_layers": [0, 0, 0]}, **settings)
    head.tensors["token_embd.weight"] = np.zeros((len(TOKENS), width))
    return head


def stub_predictor(architecture="qwen35", width=8):
    return stub_head(architecture, width, **{".block_count": 33, ".nextn_predict_layers": 1})


@pytest.fixture
def beside_heads(hub):
    """Laid out as ggml-org and Unsloth publish."""
    (hub.remote / "MTP").mkdir()
    for name in ("mtp-m-Q8_0", "MTP/m-BF16-MTP"):
        stub_predictor().write(hub.remote / f"{name}.gguf")
    for name in ("eagle3-m-Q8_0", "eagle3-m-Q5_0"):
        stub_head("eagle3").write(hub.remote / f"{name}.gguf")
    stub_head("dflash").write(hub.remote / "dflash-m-Q8_0.gguf")
    for name in ("m-MTP-Q8_0", "m-MTP-Q6_K", "m-NVFP4", "m-IQ4_XS-imatrix"):
        stub_model().write(hub.remote / f"{name}.gguf")
    Contents("imatrix").write(hub.remote / "m.imatrix.gguf")
    return hub


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q8_0", "m.q8_0.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("Q6_K", "m-MTP-Q6_K.gguf"),
        ("nvfp4", "m-NVFP4.gguf"),
        ("IQ4_XS", "m-IQ4_XS-imatrix.gguf"),
        ("m-MTP-Q8_0.gguf", "m-MTP-Q8_0.gguf"),
        ("m-Q4_K_M-00002-of-00002.gguf", "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf"),
    ],
)
def test_a_tag_names_the_model_and_not_its_heads(beside_heads, tag, expected):
    assert resolve_model(f"owner/repo:{tag}").location.endswith(f"c/{expected}")
    assert beside_heads.fetched[0] == expected


@pytest.mark.parametrize(
    ("tag", "kind", "expected"),
    [
        ("Q8_0", "mtp", "mtp-m-Q8_0.gguf"),
        ("bf16", "mtp", "MTP/m-BF16-MTP.gguf"),
        ("Q5_0", "eagle3", "eagle3-m-Q5_0.gguf"),
        ("eagle3-m-Q8_0.gguf", "eagle3", "eagle3-m-Q8_0.gguf"),
        ("mtp-m-Q8_0.gguf", "mtp", "mtp-m-Q8_0.gguf"),
        ("m.q8_0.gguf", "model", "m.q8_0.gguf"),
        ("NVFP4", "model", "m-NVFP4.gguf"),
    ],
)
def test_a_draft_tag_names_the_head(beside_heads, monkeypatch, tag, kind, expected):
    target = resolve_model("owner/repo:Q8_0")
    draft = resolve_draft(f"owner/repo:{tag}", target=target)
    assert draft.kind == kind and draft.location.endswith(f"c/{expected}")
    assert set(beside_heads.fetched) == {"m.q8_0.gguf", expected}
    assert resolve_draft(draft.location).kind == kind

    monkeypatch.setattr(huggingface_hub, "list_repo_files", Mock(side_effect=OSError("offline")))
    assert resolve_draft(f"owner/repo:{tag}", target=target) == draft


def test_a_small_model_still_drafts_when_its_own_head_lies_beside_it(beside_heads, tmp_path):
    larger = resolve_model(str(stub_head("llama", width=16).write(tmp_path / "larger.gguf")))
    assert resolve_draft("owner/repo:Q8_0", target=larger).location.endswith("m.q8_0.gguf")


def test_heads_and_models_in_the_wrong_place(beside_heads):
    for name in ("mtp-m-Q8_0", "eagle3-m-Q8_0", "dflash-m-Q8_0"):
        assert "is a drafter, not a model" in refusal(f"owner/repo:{name}.gguf")
    assert not re.search("mtp-|eagle3|dflash|imatrix|Q5_0", refusal("owner/repo:Q3_K"))
    with pytest.raises(ConfigError, match="architecture 'dflash', which is not supported"):
        resolve_draft("owner/repo:dflash-m-Q8_0.gguf")
    with pytest.raises(ConfigError, match=r"has no drafter 'NVFP4'. Choose among BF16, Q5_0,"):
        resolve_draft("owner/repo:NVFP4", target=resolve_model("owner/repo:NVFP4"))


def test_a_folder_holds_a_model_and_its_head(tmp_path):
    head = stub_predictor().write(tmp_path / "mtp-m.gguf")
    assert "is a drafter, not a model" in refusal(tmp_path)
    model = stub_model().write(tmp_path / "m.gguf")
    assert resolve_model(str(tmp_path)).location == str(model)
    assert resolve_draft(str(tmp_path)).location == str(head)
    stub_predictor("nemotron_h_moe").write(head)
    with pytest.raises(ConfigError, match="'nemotron_h_moe', which is not supported"):
        resolve_draft(str(head))


def test_suppressed_tokens_reach_the_sampler(resolved):
    files = resolved(**{"tokenizer.ggml.suppress_tokens": [7, 4]})
    defaults = model_defaults(files.generation_config, frozenset())
    assert dict(defaults.logit_bias) == {4: SUPPRESSED, 7: SUPPRESSED}
