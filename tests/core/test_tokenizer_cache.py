import json
import os
import subprocess
import sys

import pytest
import torch  # noqa: F401  With it and transformers imported, a build needs no process.
import transformers  # noqa: F401
from huggingface_hub import constants

from instep_core.checkpoint.builds import BuildCache
from instep_core.tokenization import tokenizer_build, tokenizer_files
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.tokenizer_styles import save_tokenizer


@pytest.fixture
def files(tmp_path):
    (tmp_path / "model").mkdir()
    return save_tokenizer(tmp_path / "model", "qwen2")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    return tmp_path / "assets" / "instep" / "tokenizers"


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], tokenizer_build.build
    monkeypatch.setattr(tokenizer_build, "build", lambda folder: calls.append(build(folder)))
    return calls


def test_a_router_builds_without_torch_what_a_worker_would(files, builds, cache):
    program = (
        "import sys\n"
        "from instep_core.checkpoint import model_files\n"
        "from instep_core.tokenization import tokenizer\n"
        "files = model_files.resolve_model(sys.argv[1], weights=False)\n"
        "digest = tokenizer.load_tokenizer(files).digest\n"
        "print(digest, {'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, files.folder], text=True)
    assert printed == f"{load_tokenizer(files).digest} set()\n"
    assert not builds
    (entry,) = cache.iterdir()
    entry.unlink()
    assert printed == f"{load_tokenizer(files).digest} set()\n"
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"im_end", b"im_fin")],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_built_again_once(files, builds, cache, damage):
    digest = load_tokenizer(files).digest
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_tokenizer(files).digest == load_tokenizer(files).digest == digest
    assert len(builds) == 2


def test_an_edit_is_seen_even_at_the_same_size_and_time(files):
    path = files.folder / "tokenizer_config.json"
    before, status = load_tokenizer(files), path.stat()
    path.write_text(path.read_text().replace("<think>", "<thunk>"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load_tokenizer(files)
    assert after.encode("<thunk>") == before.encode("<think>")
    assert after.digest != before.digest


def test_another_transformers_builds_again_and_keeps_the_digest(files, builds, monkeypatch):
    digest = load_tokenizer(files).digest
    monkeypatch.setattr(tokenizer_files, "version", lambda package: "99")
    assert load_tokenizer(files).digest == digest
    assert len(builds) == 2


def test_settings_that_change_no_id_keep_the_digest(files):
    digest, path = load_tokenizer(files).digest, files.folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": 7}, indent=1))
    assert load_tokenizer(files).digest == digest


def test_a_cache_that_cannot_be_written_is_passed_over(files, builds, tmp_path, monkeypatch):
    (tmp_path / "assets").touch()
    digest = load_tokenizer(files).digest
    assert load_tokenizer(files).digest == digest
    assert len(builds) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "assets"))
    assert load_tokenizer(files).digest == digest


def test_the_least_recently_used_entry_makes_room(cache):
    tokenizer_cache = BuildCache("tokenizers", 250)
    for age, key in enumerate("ab"):
        tokenizer_cache.write(key, bytes(100))
        os.utime(cache / key, (age, age))
    tokenizer_cache.read("a")
    tokenizer_cache.write("c", bytes(100))
    assert {path.name for path in cache.iterdir()} == {"a", "c"}
