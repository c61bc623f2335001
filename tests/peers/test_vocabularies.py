"""Every pre-tokenizer, and the end tokens of published vocabularies, are llama.cpp's."""

import json
import re
import subprocess
from dataclasses import replace

import pytest

from instep_core.checkpoint.gguf.header import read_header
from instep_core.checkpoint.gguf.splitters import SPLITTERS
from instep_core.checkpoint.gguf.vocabulary import end_token_ids, read_pipeline
from instep_core.tokenization.tokenizer import Tokenizer
from tests.support import llama_cpp

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]

TEXT = (
    "It's HTTPServer'S camelCase we'LL don't (a|b), x.y!?\n\n/usr/bin;\n/ 1234567.890 ١٢٣٤ ½ "
    "Naïve e\u0301 नमस्ते, สวัสดีครับ 你好。こんにちは、안녕하세요 Привет مرحبا، שלום Γειά 🦙\t\tx\r\n"
    "    indented  \n \n\n  end "
)


def published(name):
    return read_header(llama_cpp.folder("LLAMA_CPP_SOURCE") / f"models/ggml-vocab-{name}.gguf")


# llama.cpp only approximates Kimi's pattern, which test_tiktoken.py holds to tiktoken instead.
@pytest.mark.parametrize("name", [name for name in SPLITTERS if name != "kimi-k2"])
def test_pre_tokenizers(tmp_path, name):
    """Llama 3's vocabulary has many tokens that span a possible cut, so a wrong cut shows."""
    file = published("llama-bpe")
    file = replace(file, metadata=file.metadata | {"tokenizer.ggml.pre": name})
    stored = file.path.read_bytes()
    key = b"tokenizer.ggml.pre\x08\0\0\0"
    old, new = (key + len(n).to_bytes(8, "little") + n.encode() for n in ("llama-bpe", name))
    (tmp_path / "m.gguf").write_bytes(stored.replace(old, new) + bytes(32))
    text = TEXT + file.path.with_suffix(".gguf.inp").read_text(encoding="utf-8")
    (tmp_path / "text").write_bytes(text.encode())
    program = llama_cpp.folder("LLAMA_CPP_BIN") / "llama-tokenize"
    flags = "-m", tmp_path / "m.gguf", "-f", tmp_path / "text", "--ids", "--no-escape"
    done = subprocess.run([program, *flags], capture_output=True, errors="replace")
    if "unknown pre-tokenizer type" in done.stderr:
        pytest.skip(f"this build of llama.cpp predates {name}")
    assert Tokenizer(*read_pipeline(file)).encode(text) == json.loads(done.stdout)


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "gemma-4",
        "qwen2",
        "qwen35",
        "starcoder",
        "deepseek-coder",
        "phi-3",
    ],
)
def test_end_tokens(name):
    file = published(name)
    log = llama_cpp.run("llama-tokenize", "-m", file.path, "-p", "x").stderr
    theirs = dict(re.findall(r"EOG token += (\d+) '(.*)'", log))
    if name.startswith("qwen"):  # To Qwen's own tokenizer it is an ordinary word.
        theirs = {token: text for token, text in theirs.items() if text != "</s>"}
    assert end_token_ids(file) == sorted(map(int, theirs))
