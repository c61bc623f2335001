"""On published vocabularies and real weights, instep reads a GGUF file as llama.cpp does."""

import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

from instep_core.checkpoint.gguf.header import read_header
from instep_core.checkpoint.gguf.vocabulary import end_token_ids, read_pipeline
from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import Tokenizer, load_tokenizer
from tests.support import llama_cpp
from tests.support.engines import forget_models, fresh_engine
from tests.support.models import save_random_model

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]

PROSE = topics["types"]
AWKWARD = (
    "  Naïve café, e\u0301, नमस्ते, 你好, Привет 🦙\u200d⬛ it'S they'LL 1234567.890\t\tx\r\n"
    "<s> a</s> <|user|> \nb<|im_end|> <|endoftext|>c<|eot_id|><turn|>\u00a0"
    + "".join(" " * n + "x" + "\n" * n for n in range(1, 40))
    + "end"
)
CHUNK, CHUNKS = 512, 2
KINDS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["Q8_0", "Q4_K_M", "IQ4_XS", "Q2_K"],
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ["Q8_0", "Q4_K_M"],
    "ibm-granite/granite-3.1-1b-a400m-instruct": ["Q4_K_M"],
    "HuggingFaceTB/SmolLM3-3B": ["Q4_K_M"],
}
FILES = [(repo, kind) for repo, kinds in KINDS.items() for kind in kinds]


@pytest.fixture(params=FILES, ids=lambda file: "-".join(file).split("/")[1])
def model(request):
    yield llama_cpp.quantized(*request.param)
    forget_models()


def text_file(folder, text):
    (folder / "text").write_bytes(text.encode())
    return folder / "text"


@pytest.mark.parametrize(
    "name",
    [
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "gemma-4",
        "qwen2",
        "qwen35",
        "starcoder",
        "phi-3",
        "deepseek-coder",
    ],
)
def test_published_vocabularies(tmp_path, name):
    path = llama_cpp.folder("LLAMA_CPP_SOURCE") / f"models/ggml-vocab-{name}.gguf"
    file = read_header(path)
    tokenizer = Tokenizer(*read_pipeline(file), end_token_ids(file))
    text = PROSE + path.with_suffix(".gguf.inp").read_text(encoding="utf-8") + AWKWARD
    if name.startswith("qwen"):
        # llama.cpp takes this ordinary word for an end token, and Qwen's own tokenizer does not.
        text = text.replace("</s>", "")
    assert tokenizer.encode(text) == llama_cpp.tokenize(path, text_file(tmp_path, text))


def test_token_ids(tmp_path, model):
    ours = load_tokenizer(resolve_model(str(model))).encode(PROSE + AWKWARD)
    assert ours == llama_cpp.tokenize(model, text_file(tmp_path, PROSE + AWKWARD))


def test_perplexity(tmp_path, model):
    flags = "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS, "--no-warmup", "-t", 1
    done = llama_cpp.run("llama-perplexity", "-m", model, "-f", text_file(tmp_path, PROSE), *flags)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stderr + done.stdout)[1])

    tokens, engine = load_tokenizer(resolve_model(str(model))).encode(PROSE), fresh_engine(model)
    # llama.cpp scores what follows the middle token of each chunk.
    scores = [
        engine.prompt_logprobs(tokens[start : start + CHUNK])[CHUNK // 2 :]
        for start in range(0, CHUNK * CHUNKS, CHUNK)
    ]
    ours = np.exp(-np.mean(scores))
    print(f"{model.name}: perplexity {ours:.4f}, and {theirs:.4f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_memory(tmp_path, model):
    warm_up = save_random_model(tmp_path, vocab_size=64)
    command = [sys.executable, "-m", "tests.support.load_memory", warm_up, model]
    after, peak = map(int, subprocess.check_output(command).split())
    size, base = model.stat().st_size, 64 * 2**20
    print(f"{model.name}: {size >> 20} MiB take {after >> 20} MiB, and {peak >> 20} at the peak")
    assert 0.9 * size < after <= peak < 1.25 * size + base
