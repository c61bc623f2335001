"""Which kernel serves what, with every package at hand and every start-up check passing."""

import logging
from dataclasses import replace

import pytest
import torch

from instep_core.errors import ConfigError
from instep_kernels.cache_layers import Q8_0
from instep_kernels.gpu.attention import library, xformers
from instep_kernels.gpu.attention.library import AttentionSpec
from instep_kernels.gpu.attention.table import ANY_ENCODER, AttentionTable
from instep_workers.check.driver import GREEDY
from instep_workers.check.models.text import save_model
from tests.support.gpus import blind_backend, no_kernels, start_on

pytestmark = pytest.mark.filterwarnings("ignore")  # flash-attn's compiler has dozens.

H100, A100, B200 = (9, 0), (8, 0), (10, 0)
PLAIN = AttentionSpec(query_heads=32, heads=8, head_size=128)
OURS, FLASH, SPLIT, WHOLE = "NoneType", "FlashAttention", "XformersDecoding", "XformersEncoder"


@pytest.fixture(autouse=True)
def with_any_triton(monkeypatch):
    monkeypatch.setattr(xformers, "FIRST_TRITON_WITHOUT_BLOCK_POINTERS", (99, 0))


def table_for(gpu=H100, forced="auto", numerics="fast"):
    return AttentionTable(gpu, lambda *_: None, forced, numerics)


def choices(table, spec):
    """For a prompt, and for a decoding step."""
    found = (table.library_for(spec.layer(), spec, decoding=step) for step in (False, True))
    return tuple(type(each).__name__ for each in found)


@pytest.mark.parametrize(
    ("settings", "spec", "expected"),
    [
        ({"numerics": "exact"}, PLAIN, (OURS, OURS)),
        ({"numerics": "exact"}, ANY_ENCODER, (WHOLE, WHOLE)),
        ({}, PLAIN, (FLASH, SPLIT)),
        ({}, replace(PLAIN, window=4096), (FLASH, OURS)),
        ({}, replace(PLAIN, even_strides=False), (FLASH, OURS)),
        ({}, replace(PLAIN, head_size=512), (OURS, SPLIT)),
        ({}, replace(PLAIN, window=512, bidirectional=True), (OURS, OURS)),
        ({}, replace(PLAIN, window=16), (OURS, OURS)),
        ({}, replace(PLAIN, first_key=1), (OURS, OURS)),
        ({}, replace(PLAIN, sees_own=False), (OURS, OURS)),
        ({}, replace(PLAIN, dtype=torch.float32), (OURS, OURS)),
        ({}, replace(PLAIN, dtype=Q8_0), (OURS, OURS)),
        ({}, replace(PLAIN, sinks=True), (OURS, OURS)),
        ({}, replace(PLAIN, heads=1, latent=64), (OURS, OURS)),
        ({}, ANY_ENCODER, (WHOLE, WHOLE)),
        ({}, replace(ANY_ENCODER, head_size=18), (OURS, OURS)),
        ({"gpu": A100}, PLAIN, (OURS, SPLIT)),
        ({"gpu": B200}, ANY_ENCODER, (OURS, OURS)),
        ({"forced": "flash-attn"}, PLAIN, (FLASH, FLASH)),
        ({"forced": "xformers"}, PLAIN, (OURS, SPLIT)),
        ({"forced": "triton"}, PLAIN, (OURS, OURS)),
        ({"forced": "triton"}, ANY_ENCODER, (OURS, OURS)),
    ],
)
def test_the_choice(settings, spec, expected):
    assert choices(table_for(**settings), spec) == expected


def test_exact_numerics_need_no_graph_for_each_width_of_page_table():
    assert table_for().reads_tables and not table_for(numerics="exact").reads_tables


def test_the_log_says_once_what_was_chosen_and_why(caplog):
    caplog.set_level(logging.INFO)
    table = table_for()
    for spec in (PLAIN, PLAIN, replace(PLAIN, head_size=512)):
        choices(table, spec)
    chosen, passed_over = (message for message in caplog.messages if "(paged)" in message)
    assert "32/8 heads of 128 (paged): flash-attn 4." in chosen and "start-up check" in chosen
    assert passed_over.endswith(
        "triton, and not flash-attn, since its heads are multiples of 8, up to 256"
    )


def test_without_the_packages_triton_serves_unless_one_is_forced(monkeypatch):
    def missing(name):
        raise library.metadata.PackageNotFoundError(name)

    with_packages = table_for().settle([], images=True)
    monkeypatch.setattr(library.metadata, "version", missing)
    table = table_for()
    assert choices(table, PLAIN) == choices(table, ANY_ENCODER) == (OURS, OURS)
    assert table_for().settle([], images=True) != with_packages
    with pytest.raises(ConfigError, match="cannot serve any model: flash-attn-4 is not installed"):
        table_for(forced="flash-attn")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"forced": "xformers", "numerics": "exact"}, "xformers needs --numerics fast"),
        ({"forced": "flash-attn", "numerics": "exact"}, "flash-attn needs --numerics fast"),
        ({"forced": "flash-attn", "gpu": A100}, r"reads no pages at compute capability 8\.0"),
    ],
)
def test_a_forced_package_that_can_serve_nothing(settings, message):
    with pytest.raises(ConfigError, match=message):
        table_for(**settings)


def test_a_forced_package_that_cannot_serve_the_model_stops_start_up(tmp_path):
    backend = blind_backend(numerics="fast")
    backend.attention = table_for(forced="flash-attn")
    with no_kernels(), pytest.raises(ConfigError) as refusal:
        start_on(backend, save_model(tmp_path, "llama"))
    assert str(refusal.value) == (
        "--attention flash-attn cannot serve this model's layers with 6/2 heads of 12: its heads "
        "are multiples of 8, up to 256. Leave it out, or use --attention triton."
    )


def test_in_a_model_each_step_reaches_its_package_and_never_waits(tmp_path, monkeypatch):
    """Two layers of 12 KiB get a page of 28, until it is fitted to xformers."""
    model = save_model(tmp_path, "llama", head_dim=64, num_key_value_heads=3)
    backend, calls = blind_backend(numerics="fast"), []
    backend.attention = table = table_for()

    def flash(queries, *_, **__):
        calls.append("flash-attn")
        return torch.empty_like(queries), None

    def split(queries, *_, **__):
        calls.append("xformers")
        return torch.empty_like(queries)

    table.libraries["paged"].kernel = flash
    fmha = xformers.import_attention()
    monkeypatch.setattr(fmha, "memory_efficient_attention_forward", split)
    with no_kernels():
        driver, _ = start_on(backend, model)
        calls.clear()
        assert driver.generate([5, 6, 7], replace(GREEDY, max_tokens=4)).error is None
    assert calls == ["flash-attn"] * 2 + ["xformers"] * 6 and backend.gpu.replays
