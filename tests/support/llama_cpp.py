"""Runs llama.cpp's converter and tools, for the tests marked `peers`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from instep_core.checkpoint.model_files import resolve_model

_MEANINGS = {
    "LLAMA_CPP_SOURCE": "a checkout of llama.cpp",
    "LLAMA_CPP_BIN": "the folder of its built programs",
    "INSTEP_GGUF_CACHE": "a folder to keep converted models in",
}


def folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {_MEANINGS[variable]}")
    return Path(os.environ[variable])


def run(program, *arguments):
    return _check([folder("LLAMA_CPP_BIN") / program, *arguments])


def convert(*conversions):
    """Each is a list of the converter's arguments. One process makes them all."""
    script = Path(__file__).with_name("run_converter.py")
    listed = json.dumps(conversions, default=str)
    _check([sys.executable, script, folder("LLAMA_CPP_SOURCE"), listed])


def convert_adapter(*arguments):
    _check([sys.executable, folder("LLAMA_CPP_SOURCE") / "convert_lora_to_gguf.py", *arguments])


def quantized(repo, kind):
    cache, name = folder("INSTEP_GGUF_CACHE"), repo.split("/")[1]
    floats, path = cache / f"{name}-bf16.gguf", cache / f"{name}-{kind}.gguf"
    unfinished = cache / f"{name}.partial"
    cache.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        if not floats.exists():
            convert([resolve_model(repo).folder, "--outtype", "bf16", "--outfile", unfinished])
            unfinished.rename(floats)
        run("llama-quantize", floats, unfinished, kind)
        unfinished.rename(path)
    return path


def tokenize(model, text_file):
    flags = "--ids", "--log-disable", "--no-escape"
    return json.loads(run("llama-tokenize", "-m", model, "-f", text_file, *flags).stdout)


def _check(command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done
