"""Our calls through the real xformers, which checks all of them but the device.

Only its two kernels are replaced, and the Triton one only where it cannot be interpreted.
"""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

from instep_kernels.gpu.attention import xformers as calls
from instep_kernels.gpu.attention.library import AttentionSpec, UnusableError
from instep_kernels.gpu.attention.startup_check import check_library
from instep_kernels.gpu.attention.table import ANY_ENCODER
from instep_kernels.gpu.device import Gpu

pytestmark = pytest.mark.filterwarnings("ignore:warmup, rep")

SMALL = AttentionSpec(query_heads=4, heads=2, head_size=16)


@pytest.fixture
def fmha(monkeypatch):
    monkeypatch.setenv("XFORMERS_ENABLE_TRITON", "1")
    fmha = calls.import_attention()
    for op in (fmha.cutlass.FwOp, fmha.triton_splitk.FwOp):
        monkeypatch.setattr(op, "SUPPORTED_DEVICES", {"cpu"})
    # What it would demand on an A100 or an H100.
    monkeypatch.setattr(fmha.cutlass, "_minimum_gemm_alignment", lambda _: 4)
    return fmha


@pytest.fixture
def encoder(fmha, monkeypatch):
    real = fmha.cutlass.FwOp.OPERATOR

    def kernel(**named):
        _, *rest = real(**tree_map_only(torch.Tensor, lambda x: x.to("meta"), named))
        assert named["custom_mask_type"] == 0 and named["bias"] is None
        heads = (named[name].transpose(1, 2) for name in ("query", "key", "value"))
        return scaled_dot_product_attention(*heads, scale=named["scale"]).transpose(1, 2), *rest

    monkeypatch.setattr(fmha.cutlass.FwOp, "OPERATOR", kernel)
    return calls.XformersEncoder((9, 0))


@pytest.fixture
def decoding(fmha, monkeypatch):
    def apply(inputs, needs_gradient):
        """By the package's own account of a mask with the lengths that the kernel would read."""
        given, outs = inputs.attn_bias, []
        for row, count in enumerate(given.k_seqinfo.seqlen.tolist()):
            table = given.block_tables[row : row + 1, : -(-count // given.page_size)]
            seen = []
            if count:
                mask = type(given).from_seqlens([1], [count], table, given.page_size)
                seen = mask.materialize((1, table.numel() * given.page_size))[0].isfinite()
                seen = seen.nonzero()[:, 0]
            keys, values = (x[0, seen].movedim(0, 2).float() for x in (inputs.key, inputs.value))
            query = inputs.query[0, row, :, :, None].float()
            outs.append(scaled_dot_product_attention(query, keys, values, scale=inputs.scale))
        return torch.stack(outs).to(inputs.query.dtype), None

    try:
        return calls.XformersDecoding((9, 0))
    except UnusableError:
        monkeypatch.setattr(calls, "FIRST_TRITON_WITHOUT_BLOCK_POINTERS", (99, 0))
        monkeypatch.setattr(fmha.triton_splitk.FwOp, "apply", apply)
        return calls.XformersDecoding((9, 0))


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("cutlass", torch.float32), ("triton_splitk", torch.float16)]
)
def test_it_takes_a_gpu_even_where_its_extension_does_not_load(monkeypatch, kernel, dtype):
    """Beside a torch for CPUs it fails to, as it does beside one for CUDA 13."""
    monkeypatch.setenv("XFORMERS_ENABLE_TRITON", "1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    fmha = calls.import_attention()
    with FakeTensorMode():
        heads = torch.empty(1, 1, 4, 64, dtype=dtype, device="cuda")
        assert getattr(fmha, kernel).FwOp.not_supported_reasons(fmha.Inputs(*[heads] * 3)) == []


def test_it_imports_beside_flash_attn_4_and_leaves_that_importable(fmha):
    assert importlib.util.find_spec("flash_attn.cute")


@pytest.mark.parametrize(
    "spec", [ANY_ENCODER, replace(ANY_ENCODER, heads=2, head_size=72)], ids=str
)
def test_an_image_encoder(encoder, spec):
    assert encoder.objection(spec) is None
    assert check_library(Gpu(), encoder, spec, "encoder") is None


def test_encoders_that_we_keep_from_it_are_those_it_refuses(fmha, encoder):
    odd = replace(ANY_ENCODER, head_size=18)
    assert encoder.objection(odd)
    assert "% 4 != 0" in check_library(Gpu(), encoder, odd, "encoder")
    assert fmha.cutlass.FwOp.CUDA_MAXIMUM_COMPUTE_CAPABILITY == (9, 0)
    with pytest.raises(UnusableError, match=r"compute capability 9\.0"):
        calls.XformersEncoder((10, 0))


def test_a_decoding_step(decoding):
    assert decoding.objection(SMALL) is None
    assert check_library(Gpu(), decoding, SMALL, "decoding") is None


def test_decoding_that_we_keep_from_it_is_what_it_refuses(fmha, decoding):
    op = fmha.triton_splitk.FwOp
    for size in range(1, 600):
        refused = op.shape_not_supported_reasons(1, 64, size, size)
        assert bool(decoding.objection(replace(SMALL, head_size=size))) == bool(refused)
    wide = replace(SMALL, dtype=torch.float32)
    assert decoding.objection(wide) and "float32" in check_library(
        Gpu(), decoding, wide, "decoding"
    )
    paged = [kind.__name__ for kind in op.SUPPORTED_ATTN_BIAS_TYPES if "Paged" in kind.__name__]
    assert paged and not any("Local" in name for name in paged)
    assert decoding.objection(replace(SMALL, window=64))
    # Its own blocks are longer than our pages.
    decoding.op = op
    assert "page size should be divisible" in check_library(Gpu(), decoding, SMALL, "decoding")
