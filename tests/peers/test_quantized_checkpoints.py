"""What auto-round, GPTQModel and ModelOpt write from SmolLM2 is read as they read it."""

import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import instep
from instep_core.checkpoint.model_files import resolve_model
from tests.support.compressed import group, save_compressed
from tests.support.engines import fresh_engine, random_prompt
from tests.support.models import REAL_MODEL, copy_tokenizer, save_random_model
from tests.support.packed import open_checkpoint

pytestmark = pytest.mark.peers

MLP = "model.layers.0.mlp."
MATRICES = 7


def smollm(**settings):
    return AutoModelForCausalLM.from_pretrained(resolve_model(REAL_MODEL).folder, **settings)


def tokenizer():
    return AutoTokenizer.from_pretrained(resolve_model(REAL_MODEL).folder)


def assert_read_alike(folder, theirs, count=MATRICES):
    """The libraries round each product to their own type; ours are exact until then."""
    checkpoint = open_checkpoint(folder)
    assert len(theirs) == count
    for name, expected in theirs.items():
        assert torch.equal(checkpoint.read(f"{name}.weight").floats(expected.dtype), expected), name
    assert all(map(math.isfinite, fresh_engine(folder).prompt_logprobs(random_prompt(8))))
    return checkpoint


def stored_modules(folder, end):
    """Each quantised module's tensors, by the ends of their names."""
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(f".{end}") for name in tensors if name.endswith(f".{end}")]
    return {
        module: {n[len(module) + 1 :]: t for n, t in tensors.items() if n.startswith(f"{module}.")}
        for module in modules
    }


def auto_round(folder, model, form, **settings):
    library = pytest.importorskip("auto_round", reason="see Peers in docs/development.md")
    nearest = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False}
    quantizer = library.AutoRound(model, tokenizer(), device_map="cpu", **nearest, **settings)
    quantizer.quantize_and_save(str(folder), format=form)
    return next(folder.rglob("config.json")).parent


@pytest.mark.parametrize("form", ["auto_awq", "auto_round:auto_awq"])
def test_awq(tmp_path, form):
    folder = auto_round(tmp_path, smollm(num_hidden_layers=1), form, group_size=64, sym=False)
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    theirs = {
        name: dequantize_gemm(each["qweight"], each["qzeros"], each["scales"], 4, 64).T
        for name, each in stored_modules(folder, "qweight").items()
    }
    assert_read_alike(folder, theirs)


@pytest.mark.parametrize(
    ("form", "settings", "module"),
    [
        ("auto_gptq", {"bits": 4, "group_size": 64, "sym": False}, "qlinear_torch_zp"),
        ("auto_gptq", {"bits": 8, "group_size": 32}, "qlinear_torch_zp"),
        # SmolLM2's rows of 576 end in a short group.
        ("auto_round", {"layer_config": {f"{MLP}down_proj": {"bits": 8}}}, "qlinear_torch_zp"),
        ("auto_round:gptqmodel", {"group_size": 64, "sym": False}, "qlinear_torch"),
    ],
)
def test_gptq_from_auto_round(tmp_path, form, settings, module):
    original = smollm(num_hidden_layers=1)
    shapes = {name: weight.shape for name, weight in original.named_parameters()}
    folder = auto_round(tmp_path, original, form, **settings)
    linear = pytest.importorskip(f"auto_round_extension.torch.{module}").QuantLinear
    theirs = {}
    for name, tensors in stored_modules(folder, "qweight").items():
        outputs, inputs = shapes[f"{name}.weight"]
        bits = 32 * len(tensors["qweight"]) // inputs
        size = settings.get("group_size", 128)
        # The library's own layer takes only whole groups.
        layer = linear(bits, size, inputs + -inputs % size, outputs, False)
        layer.qweight[: len(tensors["qweight"])] = tensors["qweight"]
        layer.qzeros, layer.scales = tensors["qzeros"], tensors["scales"]
        theirs[name] = layer(torch.eye(inputs, layer.infeatures)).T.half()
    assert_read_alike(folder, theirs)


@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
def test_act_order_from_gptqmodel(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)  # It writes its logs to the working folder.
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few on two cores.
    monkeypatch.setenv("GPTQMODEL_DISABLE_PACK_EXT", "1")  # It would take minutes to compile.
    library = pytest.importorskip("gptqmodel", reason="see Peers in docs/development.md")
    source, folder = tmp_path / "source", tmp_path / "packed"
    smollm(num_hidden_layers=1).save_pretrained(source)
    tokenizer().save_pretrained(source)
    settings = library.QuantizeConfig(
        bits=4,
        group_size=64,
        desc_act=True,
        sym=False,
        format=form,
        device="cpu",
        offload_to_disk=False,
    )
    model = library.GPTQModel.load(str(source), settings)
    model.quantize([{"input_ids": list(random_prompt(256))}], backend=library.BACKEND.TORCH)
    model.save(str(folder))
    loaded = library.GPTQModel.load(str(folder), device="cpu", backend=library.BACKEND.TORCH)
    theirs = {}
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            # Loading may have rounded the scales to the model's own type.
            module.scales = stored_modules(folder, "qweight")[name]["scales"]
            theirs[name] = module.dequantize_weight().T
    assert assert_read_alike(folder, theirs).read(f"{MLP}up_proj.weight").order is not None


def test_nvfp4_from_modelopt(tmp_path, tmp_path_factory):
    library = pytest.importorskip(
        "modelopt.torch.quantization", reason="see Peers in docs/development.md"
    )
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    # The export copies whatever else the source's files hold, so they must hold one layer.
    source = tmp_path_factory.mktemp("source")
    smollm(num_hidden_layers=1).save_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source)
    library.quantize(model, library.NVFP4_DEFAULT_CFG, lambda each: each(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    theirs = {}
    for name, each in stored_modules(tmp_path, "weight_scale_2").items():
        shape = torch.Size([len(each["weight"]), 2 * each["weight"].shape[1]])
        theirs[name] = NVFP4QTensor(shape, torch.float32, each["weight"]).dequantize(
            scale=each["weight_scale"], double_scale=each["weight_scale_2"], block_sizes={-1: 16}
        )
    assert_read_alike(tmp_path, theirs)

    # Earlier releases wrote their settings to hf_quant_config.json only.
    smollm(num_hidden_layers=1).config.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_read_alike(tmp_path, theirs)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_a_whole_model_answers_sensibly_and_stays_small(tmp_path):
    folder = tmp_path / "packed"
    save_compressed(smollm(), folder, group("W4A16_ASYM", group_size=32))
    copy_tokenizer(folder)
    with instep.LLM(str(folder), threads=2, cache_tokens=1024) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in llm.chat(question, temperature=0, max_tokens=16).text

    warm_up = save_random_model(tmp_path / "small", vocab_size=256)
    command = [sys.executable, "-m", "tests.support.load_memory", warm_up, folder]
    after, _ = map(int, subprocess.check_output(command).split())
    assert 0.9 < after / (folder / "model.safetensors").stat().st_size < 1.25
