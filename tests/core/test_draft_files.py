"""What `--draft` names is recognised and fetched without torch."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save

from instep_core.checkpoint.draft_files import resolve_draft
from instep_core.errors import ConfigError

TENSORS = save({"a": np.zeros(2, np.float32)})
EAGLE3 = {"model_type": "llama", "draft_vocab_size": 8}
COMMIT = "c" * 40


def write(folder, config, *names):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in names:
        (folder / name).write_bytes(TENSORS)
    return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path / "remote"` as owner/head, and gives the list of what was asked for."""
    asked, cache = [], tmp_path / "models--owner--head"

    def list_files(repo, revision):
        asked.append("listing")
        return [path.name for path in (tmp_path / "remote").iterdir()]

    def download(repo, name, revision):
        asked.append(name)
        for folder in (cache / "refs", cache / "snapshots" / COMMIT):
            folder.mkdir(parents=True, exist_ok=True)
        (cache / "refs/main").write_text(COMMIT)
        return shutil.copy(tmp_path / "remote" / name, cache / "snapshots" / COMMIT)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def refuse(config):
    raise ConfigError("not supported")


@pytest.mark.parametrize("name", ["ngram", "mtp"])
def test_a_drafter_with_no_files(name):
    draft = resolve_draft(name)
    assert draft.kind == draft.location == name


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (EAGLE3, "eagle3"),
        ({"speculators_model_type": "eagle3"}, "eagle3"),
        ({"model_type": "gemma4_assistant"}, "assistant"),
    ],
)
def test_a_head_needs_no_tokenizer_and_no_supported_architecture(tmp_path, config, kind):
    draft = resolve_draft(write(tmp_path, config, "model.safetensors"), refuse)
    assert (draft.kind, draft.location) == (kind, str(tmp_path))


def test_a_draft_model_is_checked_as_any_model_is(tmp_path):
    folder = write(tmp_path, {"model_type": "llama"}, "model.safetensors")
    assert resolve_draft(folder).kind == "model"
    with pytest.raises(ConfigError, match="not supported"):
        resolve_draft(folder, refuse)


@pytest.mark.parametrize(
    ("config", "names", "words"),
    [
        (
            {"speculators_model_type": "dflash"},
            ["model.safetensors"],
            "'dflash'; expected 'eagle3'",
        ),
        (EAGLE3, [], "neither model.safetensors"),
        ({"model_type": "llama"}, ["pytorch_model.bin"], "pickled weights"),
    ],
)
def test_refusals(tmp_path, config, names, words):
    with pytest.raises(ConfigError, match=words):
        resolve_draft(write(tmp_path, config, *names))


@pytest.mark.parametrize(
    "names", [["pytorch_model.bin"], ["model.safetensors", "pytorch_model.bin"]]
)
def test_only_a_heads_weights_are_fetched_and_only_once(tmp_path, hub, names):
    write(tmp_path / "remote", EAGLE3, "optimizer.pt", *names)
    draft = resolve_draft("owner/head")
    assert [path.name for path in draft.files.weight_files] == names[:1]
    assert resolve_draft("owner/head") == draft
    assert resolve_draft(draft.location).files.weight_files == draft.files.weight_files
    assert hub == ["listing", "config.json", names[0]]


def test_an_unsupported_draft_model_is_refused_before_its_weights_are_fetched(tmp_path, hub):
    write(tmp_path / "remote", {"model_type": "t5"}, "model.safetensors")
    with pytest.raises(ConfigError, match="not supported"):
        resolve_draft("owner/head", refuse)
    assert set(hub) == {"listing", "config.json"}
