"""Our calls against the real flash-attn 4, which checks and compiles them without a GPU.

It cannot run them. Values come from a plain reading of what it documents.
"""

import inspect
import logging
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from instep_core.errors import ConfigError
from instep_kernels.comparisons import CASES, compare
from instep_kernels.gpu.attention.flash import FlashAttention
from instep_kernels.gpu.attention.library import AttentionSpec, UnusableError
from instep_kernels.gpu.attention.startup_check import check_library
from instep_kernels.gpu.attention.table import TABLE, AttentionTable
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.device import Gpu

pytestmark = pytest.mark.filterwarnings("ignore")  # Its compiler has dozens.

if not torch.cuda.is_available():
    # Its compiler reads this when it is imported, which another module's test may do first.
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"

LLAMA_8B = AttentionSpec(query_heads=32, heads=8, head_size=128)
GEMMA_WINDOW = AttentionSpec(query_heads=8, heads=4, head_size=256, window=512)
SMALL = AttentionSpec(query_heads=2, heads=1, head_size=16, window=40)
TILE = 128


@pytest.fixture(scope="module")
def interface():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASH_ATTENTION_NUM_SMS", "132")
        from flash_attn.cute import interface

        yield interface


def flash_calling(function):
    library = FlashAttention((9, 0))
    library.kernel = function
    return library


def first_call(spec):
    calls = []
    check_library(
        Gpu(), flash_calling(lambda *given, **named: calls.append((given, named))), spec, "paged"
    )
    return calls[0]


def call_with_fake_cuda_tensors(interface, monkeypatch, arch, spec):
    given, named = first_call(spec)
    monkeypatch.setattr(interface, "_get_device_arch", lambda: arch)
    with FakeTensorMode():
        given, named = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda"),
            (given, named),
        )
        return given[0], FlashAttention((9, 0)).kernel(*given, **named)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, `instep check` runs the kernel")
@pytest.mark.parametrize("spec", [LLAMA_8B, GEMMA_WINDOW], ids=str)
def test_the_package_accepts_and_compiles_our_call_for_an_h100(interface, monkeypatch, spec):
    compiled = len(interface._flash_attn_fwd.compile_cache.cache)
    queries, (result, _) = call_with_fake_cuda_tensors(interface, monkeypatch, 90, spec)
    assert (result.shape, result.dtype) == (queries.shape, queries.dtype)
    assert len(interface._flash_attn_fwd.compile_cache.cache) == compiled + 1


def test_it_reads_the_cache_where_it_lies(interface):
    """It silently copies a tensor whose strides it dislikes, and here that is the whole cache."""
    (_, keys, values), _ = first_call(replace(SMALL, head_size=24))
    assert not keys.is_contiguous()
    assert interface.maybe_contiguous(keys) is keys and interface.maybe_contiguous(values) is values


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (12, 0)], ids=str)
def test_gpus_that_we_keep_from_it_are_those_it_refuses(interface, monkeypatch, capability):
    with pytest.raises(UnusableError, match="reads no pages"):
        FlashAttention(capability)
    with pytest.raises(AssertionError, match=r"(?i)paged"):
        call_with_fake_cuda_tensors(
            interface, monkeypatch, 10 * capability[0] + capability[1], SMALL
        )


def test_heads_and_types_that_we_keep_from_it_are_those_it_refuses(interface, monkeypatch):
    def accepted(size, major):
        try:
            interface._validate_head_dims(size, size, major, 8)
        except AssertionError:
            return False
        return True

    for major, blackwell_only in ((9, set()), (10, {256, 512})):
        library, sizes = FlashAttention((major, 0)), range(1, 600)
        ours = {size for size in sizes if not library.objection(replace(SMALL, head_size=size))}
        # Those two sizes have kernels of their own, whose plan follows the batch.
        assert ours == {size for size in sizes if accepted(size, major)} - blackwell_only
    wide = replace(SMALL, dtype=torch.float32)
    assert "float32" in FlashAttention((9, 0)).objection(wide)
    with pytest.raises(AssertionError, match="must be float16"):
        call_with_fake_cuda_tensors(interface, monkeypatch, 90, wide)


def as_documented(interface, *given, **named):
    """Causal masks align at the last key, and a window includes both of its ends. Whole tiles
    are loaded, so a masked value must be finite."""
    call = inspect.signature(interface.flash_attn_varlen_func).bind(*given, **named)
    call.apply_defaults()
    a = call.arguments
    assert a["causal"] and a["num_splits"] == 1 and a["page_table"].min() >= 0
    out, starts = torch.full_like(a["q"], torch.nan), a["cu_seqlens_q"].tolist()
    for span, count in enumerate(a["seqused_k"].tolist()):
        assert count <= a["max_seqlen_k"] and starts[span + 1] - starts[span] <= a["max_seqlen_q"]
        keys, values = (a[x][a["page_table"][span]].flatten(0, 1)[:count].double() for x in "kv")
        for row in range(starts[span], starts[span + 1]):
            last, left = count - (starts[span + 1] - row), a["window_size"][0]
            first = 0 if left is None else max(last - left, 0)
            loaded = slice(first // TILE * TILE, last + 1)
            query = a["q"][row].double().unflatten(0, (keys.shape[1], -1))
            scores = query @ keys[loaded].permute(1, 2, 0) * a["softmax_scale"]
            scores[..., : first % TILE] = -torch.inf
            out[row] = (scores.softmax(-1) @ values[loaded].transpose(0, 1)).flatten(0, 1)
    return out, None


def backend_with(function, forced="auto", check=None):
    backend = GpuBackend(torch.device("cpu"), numerics="fast")
    table = {"paged": replace(TABLE["paged"], open=lambda _: flash_calling(function))}
    check = check or partial(check_library, backend.gpu)
    backend.attention = AttentionTable((9, 0), check, forced, "fast", table)
    return backend


@pytest.mark.parametrize("window", [None, 17])
def test_the_start_up_check_passes_on_what_it_documents(interface, window):
    library = flash_calling(partial(as_documented, interface))
    assert check_library(Gpu(), library, replace(SMALL, window=window), "paged") is None


@pytest.mark.parametrize("case", ["attention/grouped", "attention/window"])
def test_a_step_through_it_agrees_with_the_reference_in_any_batch(interface, case):
    calls = []

    def counted(*given, **named):
        calls.append(named)
        return as_documented(interface, *given, **named)

    backend = backend_with(counted, "flash-attn", check=lambda *_: None)
    assert compare(CASES[case], backend).passed
    assert len(calls) == 5


def varying_with_the_batch(interface, queries, *given, **named):
    out, _ = as_documented(interface, queries, *given, **named)
    return (out.view(torch.int16) ^ (len(queries) == 1)).view(out.dtype), None


def with_a_longer_window(interface, *given, window_size, **named):
    return as_documented(interface, *given, window_size=(window_size[0] + 1, 0), **named)


def with_another_signature(interface, q, k, v, block_table=None):
    raise AssertionError("this cannot be called")


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (varying_with_the_batch, "its bits changed with the batch"),
        (with_a_longer_window, "its results were off by"),
        (with_another_signature, "its start-up check raised TypeError"),
    ],
)
def test_a_failed_start_up_check_falls_back_to_triton(interface, caplog, faulty, cause):
    table, layer = backend_with(partial(faulty, interface)).attention, SMALL.layer()
    before = table.settle([], images=False)
    assert table.library_for(layer, SMALL, decoding=False) is None
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert f"triton, and not flash-attn, since {cause}" in record.getMessage()
    assert table.settle([layer], images=False) != before
    # As for a drafter's layer.
    assert table.settle([], images=False) == before


def test_a_failed_start_up_check_stops_a_forced_back_end(interface):
    table = backend_with(partial(with_another_signature, interface), "flash-attn").attention
    table.library_for(layer := SMALL.layer(), SMALL, decoding=False)
    with pytest.raises(ConfigError, match=r"--attention flash-attn cannot serve .* TypeError"):
        table.settle([layer], images=False)
