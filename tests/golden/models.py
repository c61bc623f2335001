"""Models whose weights follow from their names alone, and the bits of their answers.

No library's random generator or transcendental function is involved, so only instep can change
the result.
"""

import hashlib
import json
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.adapter_files import read_adapter
from instep_core.checkpoint.model_files import resolve_model
from instep_kernels.quantization.blocks import GGUF_KINDS
from instep_workers.check.models.adapters import USUAL_MODULES, write_adapter
from instep_workers.check.models.pooling import POOLING_MODELS, save_pooling_model
from instep_workers.check.models.text import SMALL_VOCAB, save_model
from instep_workers.check.models.vision import SIGLIP_FAMILIES, save_vision_weights
from instep_workers.check.pooling import pack_job, run_jobs
from tests.support.engines import GREEDY, fresh_engine
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import FAMILIES
from tests.support.packed import awq, gptq, save_packed
from tests.support.pooling import pooling_engine
from tests.support.vision import SMALL_IMAGE_TOKEN, VISION_FAMILIES, image_span

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
GREEDY = replace(GREEDY, max_tokens=12, logprobs=2, score_prompt=True)
SAMPLED = replace(
    GREEDY,
    seed=2**63 + 5,
    temperature=1.3,
    top_k=100,
    top_p=0.97,
    min_p=0.001,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    presence_penalty=0.1,
    logit_bias=((5, 1.5),),
)


def named_bytes(name, count):
    return np.frombuffer(hashlib.shake_256(name.encode()).digest(count), np.uint8).copy()


def _weights(name, shape):
    signed = named_bytes(name, 2 * shape.numel()).view("<i2") / 2.0**15
    if sum(size > 1 for size in shape) > 1:
        values = signed * 2.5 / np.sqrt(shape[-1])
    elif name.endswith("A_log"):
        values = signed - 2.5
    elif name.endswith(("_min", "_max")):
        values = signed / 4 + (-2 if name.endswith("_min") else 2)
    else:
        values = signed / 2 + (0 if "bias" in name else 1)
    return torch.from_numpy(values.astype(np.float32)).reshape(shape)


def fill(folder):
    """Replaces the weights that transformers drew."""
    path = folder / "model.safetensors"
    save_file({name: _weights(name, old.shape) for name, old in load_file(path).items()}, path)
    return folder


def _prompt(length):
    return tuple(3 + int(byte) % 200 for byte in named_bytes("prompt", length))


def _digest(driver, prompt, images=(), adapter=None):
    jobs = [
        driver.submit(prompt, options, images=images, adapter=adapter)
        for options in (GREEDY, SAMPLED)
    ]
    driver.finish()
    digest = hashlib.sha256()
    for answer in (driver.answers[job] for job in jobs):
        assert len(answer.tokens) == GREEDY.max_tokens
        digest.update(np.array(answer.tokens, "<i4"))
        for score in (*answer.started.prompt_scores, *answer.scores):
            digest.update(np.array([score.logprob, *np.ravel(score.alternatives)], "<f8"))
    return digest.hexdigest()[:16]


def _text(family, folder, engine, shape=None, length=150, **settings):
    model = fill(save_model(folder, family, **shape or {}))
    # The usual length is more than every window, and than a block of keys.
    return _digest(engine(model, **settings), _prompt(length))


def _adapted(folder, engine, quantize=None, **kind):
    model = fill(save_model(folder / "model", "llama", **WIDE))
    modules = USUAL_MODULES if kind.get("dora") else f"{USUAL_MODULES}|.*embed_tokens|lm_head"
    source = write_adapter(model, folder / "adapter", rank=20, modules=modules, **kind)
    adapter = read_adapter(str(source), resolve_model(str(model)))
    return _digest(engine(model, quantize=quantize), _prompt(40), adapter=adapter)


def _vision(family, folder, engine):
    model = fill(save_vision_weights(folder, family))
    shape, length = ((32, 32), 16) if family in SIGLIP_FAMILIES else ((60, 72), 30)
    pixels = named_bytes("image", shape[0] * shape[1] * 3).reshape(*shape, 3)
    prompt = (*_prompt(9), *[SMALL_IMAGE_TOKEN] * length, *_prompt(9))
    return _digest(engine(model), prompt, (image_span(pixels, 9, length),))


def _pooling(name, folder, _, **settings):
    for path in save_pooling_model(folder, name).rglob("model.safetensors"):
        fill(path.parent)
    job = pack_job("job", [_prompt(length) for length in (290, 7)], pairs=True)
    return hashlib.sha256(run_jobs(pooling_engine(folder, **settings), [job])).hexdigest()[:16]


def _fp8(folder, engine):
    path = fill(save_model(folder, "llama", **WIDE)) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        codes = named_bytes(name, tensors[name].numel()) & 0xBF  # Under 2, and so never NaN.
        tensors[name] = torch.from_numpy(codes).view(torch.float8_e4m3fn).view(-1, 256)
        tensors[name + "_scale"] = torch.tensor(0.125)
    save_file(tensors, path)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (folder / "config.json").write_text(json.dumps(config))
    return _digest(engine(folder), _prompt(40))


_PACKED = {
    "awq": awq(),
    "gptq-act-order": gptq(desc_act=True, group_size=128),
    "gptq-8-bit": gptq(bits=8, sym=True, group_size=32),
}


def _packed(settings, folder, engine):
    source = fill(save_model(folder / "source", "llama", **WIDE))
    return _digest(engine(save_packed(source, folder / "packed", settings)[0]), _prompt(40))


# Where each block keeps its float16 scales, which must be finite and small.
_SCALES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
    "NVFP4": (),
}
_EXPONENTS = {"Q8_0": -14, "Q2_K": -8, "Q3_K": -10, "IQ4_NL": -11}


def _gguf(kind, folder, engine):
    contents = convert(fill(save_model(folder / "source", "llama", vocab_size=len(TOKENS), **WIDE)))
    stored = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[stored]
    scale = np.array([2.0 ** _EXPONENTS.get(kind, -14 if weights == 256 else -8)], "<f2")
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    for key, value in contents.settings.items():
        if value is not None:
            full = "llama" + key if key.startswith(".") else key
            writer.add_key_value(full, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in contents.tensors.items():
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
            continue
        blocks = named_bytes(name, tensor.size // weights * size).reshape(-1, size)
        for at in _SCALES.get(kind, (0,)):
            blocks[:, at : at + 2] = scale.view(np.uint8)
        if kind == "MXFP4":
            blocks[:, 0] = 120 + blocks[:, 0] % 3
        elif kind == "NVFP4":
            blocks[:, :4] &= 0x1F
            if name.startswith("blk."):
                writer.add_tensor(name.replace(".weight", ".scale"), np.array([0.7], "<f4"))
        writer.add_tensor(name, blocks.reshape(len(tensor), -1), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return _digest(engine(folder / "model.gguf"), _prompt(40))


_ROPES = {
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 2048},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}

CASES = {
    **{family: partial(_text, family) for family in FAMILIES},
    **{f"{family}/vision": partial(_vision, family) for family in VISION_FAMILIES},
    **{
        f"llama/{dtype}": partial(_text, "llama", dtype=dtype)
        for dtype in ("float32", "float16", "bfloat16")
    },
    **{
        f"llama/rope-{kind}": partial(
            _text, "llama", shape={"rope_parameters": {"rope_type": kind, "rope_theta": 1e4} | rest}
        )
        for kind, rest in _ROPES.items()
    },
    # Its answer starts in the fourth run of keys and ends in the fifth.
    "long-context": partial(_text, "llama", length=2043, cache_tokens=8192),
    "llama/q8_0": partial(_text, "llama", shape=WIDE, quantize="q8_0"),
    "llama/fp8": _fp8,
    **{f"llama/{name}": partial(_packed, settings) for name, settings in _PACKED.items()},
    "llama/kv-float16": partial(_text, "llama", kv_dtype="float16"),
    "gemma4/kv-float16": partial(_text, "gemma4", kv_dtype="float16"),
    "deepseek_v3/kv-float16": partial(_text, "deepseek_v3", kv_dtype="float16"),
    "llama/kv-q8_0": partial(_text, "llama", shape=WIDE, kv_dtype="q8_0"),
    "gemma4/kv-q8_0": partial(_text, "gemma4", kv_dtype="q8_0"),
    "deepseek_v3/kv-q8_0": partial(_text, "deepseek_v3", kv_dtype="q8_0"),
    "long-context/kv-q8_0": partial(_text, "llama", length=1019, kv_dtype="q8_0"),
    **{f"llama/gguf-{kind}": partial(_gguf, kind) for kind in GGUF_KINDS},
    **{f"pooling/{name}": partial(_pooling, name) for name in POOLING_MODELS},
    "pooling/bert/bfloat16": partial(_pooling, "bert", dtype="bfloat16"),
    "pooling/bert/q8_0": partial(_pooling, "bert", quantize="q8_0"),
    "llama/lora": _adapted,
    "llama/lora-q8_0": partial(_adapted, quantize="q8_0", dtype=torch.bfloat16),
    "llama/dora": partial(_adapted, dora=True),
}


def bits(case, folder, engine=fresh_engine):
    """A digest of the case's tokens and log-probabilities, or of its vectors."""
    return CASES[case](folder, engine)


def save_named_llama(folder):
    """With a config.json of our own, so that its engine id depends on no library's defaults."""
    fill(save_model(folder, "llama"))
    config = FAMILIES["llama"] | {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": SMALL_VOCAB,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
