import json
import pickle
import socket

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import save

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from tests.support.tokenizer_styles import SMOLLM2

INDEX = "model.safetensors.index.json"
TENSORS = save({"weight": np.zeros(4, np.float32)})


def index_of(*shards):
    return json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(shards)}}).encode()


NEEDED = {
    "config.json": b'\xef\xbb\xbf{\r\n"model_type": "llama"\r\n}\r\n',
    "generation_config.json": b'{"top_k": 5}',
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b"{}",
    "additional_chat_templates/tool_use.jinja": b"",
    INDEX: index_of("b.safetensors", "a.safetensors", "a.safetensors"),
    "a.safetensors": TENSORS,
    "b.safetensors": TENSORS,
}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": TENSORS}
UNNEEDED = ("consolidated.safetensors", "onnx/model.onnx", "modeling.py", "pytorch_model.bin")


def write(folder, files):
    for name, data in files.items():
        if data is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
    return str(folder)


def refusal(*arguments, **options):
    with pytest.raises(ConfigError) as caught:
        resolve_model(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


class FakeHub:
    """Fills a cache of the real layout, and records the calls that would use the network."""

    def __init__(self, cache):
        self.repo = cache / "models--owner--model"
        self.calls, self.transferred, self.failures = 0, [], {}
        self.files, self.revisions = NEEDED | dict.fromkeys(UNNEEDED), []

    def list_repo_files(self, repo, revision):
        self.calls += 1
        self.revisions.append(revision)
        if "listing" in self.failures:
            raise self.failures["listing"]
        return list(self.files)

    def hf_hub_download(self, repo, name, revision):
        self.calls += 1
        if name in self.failures:
            raise self.failures.pop(name)
        commit = "c" * 40
        path = self.repo / "snapshots" / commit / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.repo / "refs").mkdir(exist_ok=True)
        if revision != commit:
            (self.repo / "refs" / (revision or "main")).write_text(commit)
        if not path.exists():
            path.write_bytes(self.files[name])
            self.transferred.append(name)
        return str(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", fake.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


def test_a_folder_is_read_through_its_index(tmp_path):
    files = resolve_model(write(tmp_path, NEEDED | {"consolidated.safetensors": TENSORS}))
    assert files.config == {"model_type": "llama"}
    assert files.generation_config == {"top_k": 5}
    assert files.weight_files == (tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert pickle.loads(pickle.dumps(files)) == files


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": b'{"a": '}, "config.json is not valid JSON"),
        ({"config.json": b"[" * 100_000}, "config.json is not valid JSON"),
        ({"config.json": b"[]"}, "expected a JSON object"),
        ({"config.json": "{}".encode("utf-16")}, "not UTF-8"),
        ({"generation_config.json": b""}, "generation_config.json is not valid JSON"),
        ({"b.safetensors": None}, "lacks 'b.safetensors'"),
        ({"b.safetensors": TENSORS[:-1]}, "damaged or cut off"),
        ({"b.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        (ADAPTER, "has an adapter (adapter_config.json and adapter_model.safetensors)"),
        (ADAPTER | {"config.json": None}, "has an adapter"),
        ({"config.json": b'{"configuration_files": []}'}, "sets configuration_files"),
        ({"config.json": b'{"transformers_weights": "c.safetensors"}'}, "lacks 'c.safetensors'"),
        ({"config.json": b'{"transformers_weights": "../a.safetensors"}'}, "inside the model's"),
        ({INDEX: None}, "Fetch the index"),
        ({INDEX: b"{}"}, "no 'weight_map'"),
        *[
            ({INDEX: index_of(name)}, "inside the model's folder")
            for name in ("../a.safetensors", "/a.safetensors", "..\\a.safetensors", "a.bin", [])
        ],
    ],
)
def test_a_broken_folder_gets_one_clear_line(tmp_path, change, expected):
    assert expected in refusal(write(tmp_path, NEEDED | change))


def test_pickled_weights_are_refused(tmp_path):
    folder = write(tmp_path, {"config.json": b"{}", "pytorch_model.bin": b""})
    assert "Convert them to safetensors" in refusal(folder)


def test_a_wrong_path_is_never_sent_to_the_hub(tmp_path, hub):
    (tmp_path / "llama").mkdir()
    folder = write(tmp_path / "llama", NEEDED)
    assert f"Did you mean {folder!r}?" in refusal(str(tmp_path / "lama"))
    assert "Check the path" in refusal(str(tmp_path / "no" / "such"))
    assert "is a file" in refusal(f"{folder}/config.json")
    assert "has no revision" in refusal(folder, "v2")
    assert "nor a hub name" in refusal("owner/a..b")
    assert "nor a hub name" in refusal("./nothing")
    assert "empty" in refusal("")
    assert hub.calls == 0


@pytest.mark.parametrize("revision", [None, "v2"])
def test_only_what_is_needed_is_downloaded_and_only_once(hub, revision):
    first = resolve_model("owner/model", revision)
    assert sorted(hub.transferred) == sorted(NEEDED)
    hub.calls = 0
    assert resolve_model("owner/model", revision) == first
    assert hub.calls == 0


@pytest.mark.parametrize("name", NEEDED)
def test_an_interrupted_download_goes_on(hub, name):
    hub.failures[name] = ConnectionError("no\nroute")
    assert "cannot be downloaded: no route" in refusal("owner/model")
    resolve_model("owner/model")
    assert sorted(hub.transferred) == sorted(NEEDED)


def cache_as_another_program(hub, *names):
    for name in ("config.json", *names):
        hub.hf_hub_download("owner/model", name, None)
    return hub.repo / "snapshots" / ("c" * 40)


@pytest.mark.parametrize("weights", [False, True])
def test_what_another_program_left_out_is_fetched_from_the_same_commit(hub, weights):
    folder = cache_as_another_program(
        hub, "tokenizer.json", INDEX, "a.safetensors", "b.safetensors"
    )
    assert resolve_model("owner/model", weights=weights).generation_config == {"top_k": 5}
    assert sorted(hub.transferred) == sorted(NEEDED)
    assert hub.revisions == [folder.name]


def test_a_file_that_the_model_lacks_is_asked_for_once(hub):
    del hub.files["generation_config.json"]
    first, hub.calls = resolve_model("owner/model", weights=False), 0
    assert resolve_model("owner/model", weights=False) == first
    assert hub.calls == 0


def test_a_deleted_file_or_a_damaged_record_is_made_good(hub):
    first = resolve_model("owner/model")
    (record,) = hub.repo.glob("instep/*")
    for content in (record.read_text(), '{"files": ["conf'):
        record.write_text(content)
        (first.folder / "generation_config.json").unlink()
        assert resolve_model("owner/model") == first


def test_without_the_hub_a_cache_must_account_for_the_defaults(hub):
    folder = cache_as_another_program(hub, *NEEDED.keys() - {"generation_config.json"})
    hub.failures["listing"] = ConnectionError("no route")
    assert "The cache has no generation_config.json" in refusal("owner/model")
    # This is how the hub's client records that a file does not exist.
    absent = hub.repo / ".no_exist" / folder.name
    absent.mkdir(parents=True)
    (absent / "generation_config.json").touch()
    assert resolve_model("owner/model").folder == folder


def test_without_the_hub_a_whole_cache_of_another_program_serves(hub):
    folder = cache_as_another_program(hub, *NEEDED)
    hub.failures["listing"] = ConnectionError("no route")
    assert resolve_model("owner/model").folder == folder


@pytest.mark.parametrize("cached", [False, True])
def test_an_adapter_on_the_hub_is_refused_before_anything_moves(hub, cached):
    if cached:
        cache_as_another_program(hub, *NEEDED)
    hub.files, hub.transferred = hub.files | ADAPTER, []
    assert "has an adapter" in refusal("owner/model")
    assert hub.transferred == []


def test_the_settings_that_a_merged_adapter_left_behind_do_no_harm(tmp_path):
    assert resolve_model(write(tmp_path, NEEDED | {"adapter_config.json": b"{}"})).weight_files


def test_without_a_generation_config_the_defaults_are_in_config_json(tmp_path):
    config = {"top_k": 3, "top_p": None, "text_config": {"top_k": 4, "top_p": 0.5}}
    change = {"config.json": json.dumps(config).encode(), "generation_config.json": None}
    settings = resolve_model(write(tmp_path, NEEDED | change)).generation_config
    assert (settings["top_k"], settings["top_p"]) == (3, 0.5)


def test_a_config_is_refused_before_anything_else_moves(hub):
    def check(config):
        raise ConfigError(f"No {config['model_type']}.")

    assert refusal("owner/model", check=check) == "No llama."
    assert hub.transferred == ["config.json"]
    resolve_model("owner/model")
    assert refusal("owner/model", check=check) == "No llama."


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, kind, expected):
    hub.failures["listing"] = kind.__new__(kind)  # Its constructor wants a whole HTTP response.
    assert expected in refusal("owner/model", "v9")


def test_a_cached_real_model_needs_no_network(monkeypatch):
    expected = resolve_model(SMOLLM2)
    for name in ("connect", "send", "sendall"):
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("used the network"))
    assert resolve_model(SMOLLM2) == expected
