"""Reading adapters into snapshots, and refusing those that would give wrong answers."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from instep_core.checkpoint import adapter_files
from instep_core.checkpoint.adapter_files import read_adapter
from instep_core.checkpoint.adapters import snapshot as snapshots
from instep_core.checkpoint.adapters.snapshot import unpack
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import ConfigError
from tests.core.test_model_files import hub as hub
from tests.core.test_model_files import write

SETTINGS = {"num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 10}
MODEL = ModelFiles("owner/base", Path(), SETTINGS, {}, ())
Q = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = np.arange(64, dtype="f4").reshape(2, 32), np.ones((8, 2), "f2")
TENSORS = {f"{Q}.lora_A.weight": A, f"{Q}.lora_B.weight": B}


def files(tensors=TENSORS, **settings):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": "owner/base"}
    return {
        "adapter_config.json": json.dumps(config | settings).encode(),
        "adapter_model.safetensors": save(tensors),
    }


def modules(source):
    return unpack(np.frombuffer(read_adapter(str(source), MODEL).data, np.uint8)).modules


def refusal(source):
    with pytest.raises(ConfigError) as caught:
        read_adapter(str(source), MODEL)
    assert str(source) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def test_the_digest_follows_what_decides_an_answer_and_nothing_else(tmp_path):
    def digest(contents):
        return read_adapter(write(tmp_path, contents), MODEL).digest

    first, marked = digest(files()), files()
    marked["adapter_config.json"] = b"\xef\xbb\xbf" + marked["adapter_config.json"] + b"\r\n"
    assert digest(marked) == digest(files(lora_dropout=0.1, target_modules=["b", "a"])) == first
    changed = files(TENSORS | {f"{Q}.lora_A.weight": A + 1})
    others = [changed, files(lora_alpha=7), files(use_rslora=True)]
    assert len({first, *map(digest, others)}) == 4


def from_hub(name, file=""):
    folder = Path(f"/cache/models--{name.replace('/', '--')}/snapshots/0123") / file
    return replace(MODEL, name=str(folder), folder=folder)


@pytest.mark.parametrize(
    ("base", "model"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B"),
        ("Qwen/Qwen2.5-Coder-7B", "Qwen/Qwen2.5-7B"),
        ("/hub/models--google--gemma-3-4b-pt/snapshots/4567", "unsloth/gemma-3-4b-it-GGUF"),
    ],
)
def test_an_adapter_for_another_model_of_the_same_shape_is_refused(base, model, tmp_path):
    source = write(tmp_path, files(base_model_name_or_path=base))
    with pytest.raises(ConfigError, match=f"another base model.*and this is '{model}'"):
        read_adapter(source, from_hub(model), ["chat"])
    assert read_adapter(source, from_hub(model), ["chat", base]).rank == 2


@pytest.mark.parametrize(
    ("base", "model"),
    [
        ("unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", "meta-llama/Llama-3.1-8B-Instruct"),
        ("meta-llama/Llama-3.1-8B", "RedHatAI/Meta-Llama-3.1-8B-quantized.w4a16"),
        ("meta-llama/Llama-3.1-8B", "RedHatAI/Meta-Llama-3.1-8B-FP8-dynamic"),
        ("Qwen/Qwen3-8B", "bartowski/Qwen_Qwen3-8B-GGUF"),
        ("Qwen/Qwen3-8B", "someone/Qwen3-8B-Q4_K_M-GGUF"),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4"),
        ("/data/Qwen3-8B/", "Qwen/Qwen3-8B-AWQ"),
    ],
)
def test_a_quantised_copy_of_the_base_is_the_base(base, model, tmp_path, caplog):
    read_adapter(write(tmp_path, files(base_model_name_or_path=base)), from_hub(model))
    assert not caplog.records


def test_a_folder_may_hold_any_model_and_so_only_warns(tmp_path, caplog):
    local = replace(MODEL, name="models/chat", folder=Path("models/chat"))
    for base, model in (("owner/base", local), ("/data/merged", from_hub("owner/base"))):
        read_adapter(write(tmp_path, files(base_model_name_or_path=base)), model)
        assert f"trained on '{base}'" in caplog.text


def test_a_snapshot_keeps_types_and_values(tmp_path):
    [(name, module)] = modules(write(tmp_path, files())).items()
    assert (name, module.scale, module.magnitude) == ("model.layers.1.self_attn.q_proj", 3, None)
    assert (module.a.data.tobytes(), module.b.kind, module.b.shape) == (A.tobytes(), "F16", (8, 2))


def renamed(old, new):
    return {name.replace(old, new): tensor for name, tensor in TENSORS.items()}


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (files(peft_type="IA3"), "peft_type is 'IA3'"),
        *(
            (files(init_lora_weights=start), f"'{start}', so it was trained on altered base")
            for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")
        ),
        *(
            (files(**{key: [1]}), key)
            for key in (
                *("modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias"),
                *("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora"),
                *("arrow_config", "kasa_config", "use_something_new"),
            )
        ),
        (files(r=4), "not from one save"),
        (files(use_dora=True), "no magnitude vector"),
        (files(lora_alpha="6"), "expected a number"),
        (files(lora_alpha=float("nan")), "expected a number"),
        (files(alpha_pattern={"(": 1}), "no regular expression"),
        (files(rank_pattern=[1]), "expected an object"),
        (files({}), "no LoRA matrix"),
        (files({f"{Q}.lora_A.weight": A}), "lacks its matrix B"),
        (files(TENSORS | {f"{Q}.lora_B.weight": B.T.copy()}), "[outputs, rank]"),
        (files(TENSORS | {f"{Q}.lora_B.weight": B.astype("i4")}), "is of type I32"),
        (files(TENSORS | {f"{Q}.base_layer.bias": B[0]}), "base_layer.bias', which is no LoRA"),
        (files(renamed("layers.1", "layers.2")), "another base model, 'owner/base'"),
        (files(renamed("q_proj", "o_proj")), "hidden size of 8, and the model's is 32"),
        (files(TENSORS | {"lm_head.weight": np.zeros((12, 32), "f4")}), "has 12 tokens"),
        (files() | {"adapter_model.safetensors": save(TENSORS)[:-1]}, "damaged or cut off"),
        (files() | {"adapter_model.safetensors": None, "adapter_model.bin": b""}, "pickled"),
        (files() | {"adapter_model.safetensors": None}, "no adapter_model.safetensors"),
        (files() | {"adapter_config.json": b"{"}, "not valid JSON"),
        ({}, "Expected a folder with adapter_config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_is_refused_by_name(contents, expected, tmp_path):
    assert expected in refusal(write(tmp_path, contents))


def test_a_size_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_ADAPTER_BYTES", 100)
    assert "the limit is 100" in refusal(write(tmp_path, files()))


def test_a_folder_that_is_saved_over_meanwhile_is_refused(tmp_path, monkeypatch):
    read = adapter_files.peft.read_peft

    def overtaken(*arguments):
        write(tmp_path, files(lora_alpha=1000))
        return read(*arguments)

    monkeypatch.setattr(adapter_files.peft, "read_peft", overtaken)
    assert "changed while they were read" in refusal(write(tmp_path, files()))


def test_the_hub_gives_only_the_two_files_and_is_then_left_alone(hub):
    hub.files = files() | {"optimizer.pt": b""}
    first = read_adapter("owner/model@step-5", MODEL)
    assert (sorted(hub.transferred), hub.revisions) == (sorted(files()), ["step-5"])
    calls = hub.calls
    assert read_adapter("owner/model@step-5", MODEL) == first and hub.calls == calls


def test_a_variant_on_the_hub_is_refused_before_its_weights_are_fetched(hub):
    hub.files = files(lora_bias=True)
    assert "lora_bias" in refusal("owner/model") and hub.transferred == ["adapter_config.json"]


def write_gguf(path, kind="adapter", alpha=6.0, **more):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(kind)
    if kind == "adapter":
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor(
        "blk.0.attn_q.weight.lora_a", gguf.quantize(A, eight_bits), raw_dtype=eight_bits
    )
    for name, tensor in {"blk.0.attn_q.weight.lora_b": B, **more}.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("alpha", "scale"), [(6.0, 3), (0.0, 1)])
def test_a_gguf_adapter_is_read_from_a_file_or_the_hub(alpha, scale, tmp_path, hub):
    path = write_gguf(tmp_path / "tuned-q8_0.gguf", alpha=alpha)
    hub.files = {path.name: path.read_bytes()}
    for source in (path, "owner/model:Q8_0"):
        module = modules(source)["blk.0.attn_q"]
        assert module.scale == scale and np.allclose(module.a.items.view("f4"), A, atol=0.3)


def test_other_gguf_files_are_refused(tmp_path):
    assert "GGUF 'model'" in refusal(write_gguf(tmp_path / "model.gguf", "model"))
    normed = write_gguf(tmp_path / "normed.gguf", **{"output_norm.weight": A[0]})
    assert "output_norm.weight, which is no LoRA matrix" in refusal(normed)
