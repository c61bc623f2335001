"""Qwen's images: M-RoPE and deepstack, wherever a step, a cache hit or a draft begins."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.check.models.text import save_blurred_copy
from instep_workers.check.models.vision import save_vision_target
from instep_workers.engine import model_runner
from instep_workers.kv_cache.grids import ImageGrid, rotary_shifts
from instep_workers.loading.load import load_model
from instep_workers.models.registry import check_supported
from instep_workers.startup.build import start_engine
from tests.support.engines import SAMPLED, Driver, fresh_engine
from tests.support.family_checks import BOUND, assert_builds_at_full_size
from tests.support.models import FAMILIES
from tests.support.proposals import BIASED
from tests.support.vision import VISION_FAMILIES, VisionOracle, image_prompt, save_vision_model
from tests.workers.test_overlap import late_engine
from tests.workers.test_vision_models import worst_difference

each_kind = pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
TOKENS, IMAGES = image_prompt("qwen3_vl")


def ask(driver, length=None, sampling=SAMPLED, **fields):
    return driver.generate(TOKENS[:length], sampling, images=IMAGES, **fields)


def edited(model, folder, change):
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    changed = {name: change(name, tensor).contiguous() for name, tensor in tensors.items()}
    assert any(not torch.equal(changed[name], tensor) for name, tensor in tensors.items())
    save_file(changed, folder / "model.safetensors")
    return folder


def test_positions_are_transformers_however_a_sequence_is_cut(vision_model):
    oracle, ids = VisionOracle(vision_model("qwen3_vl")), torch.tensor([TOKENS])
    kinds, sizes = ids == oracle.model.config.image_token_id, oracle._inputs(IMAGES)
    expected = oracle.model.model.get_rope_index(ids, kinds.long(), sizes["image_grid_thw"])[0]
    grids = [ImageGrid.of(image, 12) for image in IMAGES]
    for start in range(len(TOKENS)):
        for end in range(start + 1, len(TOKENS) + 1, 7):
            ours = rotary_shifts(grids, start, end) + np.arange(start, end)[:, None]
            assert ours.tolist() == expected[:, 0, start:end].T.tolist()


@each_kind
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, 2, 1), None], ids=["time", "swapped", "cache"])
def test_other_rotary_positions_fail_the_bound(vision_model, monkeypatch, family, axes):
    def wrong(*span):
        return rotary_shifts(*span)[:, axes] if axes else 0 * rotary_shifts(*span)

    monkeypatch.setattr(model_runner, "rotary_shifts", wrong)
    assert worst_difference(vision_model(family), vision_model(family), family) > 10 * BOUND


@pytest.mark.parametrize("dropped", ["list.0.linear_fc2", "list.1.linear_fc2", "pos_embed"])
def test_dropping_a_deepstack_feature_or_the_places_fails_the_bound(
    vision_model, tmp_path, dropped
):
    model = vision_model("qwen3_vl")
    broken = edited(model, tmp_path / "broken", lambda name, x: x * (dropped not in name))
    assert worst_difference(broken, model, "qwen3_vl") > 10 * BOUND


def test_a_dense_qwen3_5_with_its_usual_sections(tmp_path):
    save_vision_model(
        tmp_path, "qwen3_5_moe", model_type="qwen3_5", text_config=FAMILIES["qwen3_5"]
    )
    assert worst_difference(tmp_path, tmp_path, "qwen3_5") < BOUND


def test_the_reference_turns_by_the_same_axes(vision_model):
    model = vision_model("qwen3_vl")
    config = EngineConfig(model=str(model), dtype="float32", cache_tokens=256)
    ours = ask(Driver(start_engine(config, ReferenceBackend())[0]))
    expected = ask(fresh_engine(model, dtype="float32"))
    assert [s.logprob for s in ours.scores] == pytest.approx(
        [s.logprob for s in expected.scores], abs=BOUND
    )


@pytest.mark.parametrize("inner", [40, 36, 72])
def test_experts_load_transposed_or_not(tmp_path, inner):
    """With the last two widths, one of the two tensors is square."""
    text = VISION_FAMILIES["qwen3_vl_moe"]["text_config"] | {"moe_intermediate_size": inner}
    model = save_vision_model(tmp_path / "saved", "qwen3_vl_moe", text_config=text)
    upright = VisionOracle(model).model.state_dict()
    answers = set()
    for name, turn in (("upright", lambda x: x), ("published", lambda x: x.mT)):
        folder = shutil.copytree(model, tmp_path / name)
        tensors = {k: (turn(x) if ".experts." in k else x).contiguous() for k, x in upright.items()}
        save_file(tensors, folder / "model.safetensors")
        answers.add(str(ask(fresh_engine(folder)).bits))
    assert len(answers) == 1


@each_kind
def test_a_hit_inside_an_image_or_after_it(vision_model, family):
    model, end = vision_model(family), IMAGES[1].start + IMAGES[1].length
    expected = ask(fresh_engine(model)).bits
    driver = fresh_engine(model)
    first, again = ask(driver, end), ask(driver, end)
    assert again.cached == end - 1 and again.bits == first.bits
    longer = ask(driver)
    assert longer.cached >= end - 1 and longer.bits == expected


@each_kind
def test_a_job_goes_on_elsewhere(vision_model, family):
    whole = ask(fresh_engine(vision_model(family)))
    rest = ask(fresh_engine(vision_model(family)), generated=tuple(whole.tokens[:5]))
    assert (rest.tokens, rest.scores) == (whole.tokens[5:], whole.scores[5:])


@each_kind
def test_steps_planned_ahead(vision_model, family):
    driver, backend = late_engine(vision_model(family), step_tokens=16)
    assert ask(driver).bits == ask(fresh_engine(vision_model(family))).bits
    assert backend.seen["fed"]


@each_kind
def test_ngrams_and_a_draft_model(tmp_path, family):
    target = save_vision_target(tmp_path / "target", family)
    sampling = replace(BIASED, max_tokens=40)
    expected = ask(fresh_engine(target), sampling=sampling).bits
    for draft in ("ngram", save_blurred_copy(target, tmp_path / "draft")):
        answer = ask(fresh_engine(target, draft=draft, draft_tokens=3), sampling=sampling)
        assert answer.bits == expected and answer.accepted


def test_a_stage_is_sent_only_the_features_that_it_or_later_ones_read(vision_model):
    model = load_model(EngineConfig(model=str(vision_model("qwen3_vl"))), CpuBackend()).model
    widths = [replace(model, stage=range(start, 2)).input_width(()) for start in (1, 2)]
    assert widths == [2 * model.hidden_size, model.hidden_size]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"text_config": {"rope_scaling": {"mrope_interleaved": False}}}, "mrope_interleaved"),
        ({"text_config": {"rope_scaling": {"type": "mrope"}}}, "'mrope'"),
        ({"vision_config": {"hidden_act": "quick_gelu"}}, "'quick_gelu'"),
        ({"vision_config": {"in_channels": 4}}, "in_channels 4"),
        ({"model_type": "qwen2_5_vl"}, "'qwen2_5_vl'"),
    ],
)
def test_a_variant_is_refused_by_name(change, named):
    with pytest.raises(ConfigError, match=f"{named}.* is not supported"):
        check_supported(VISION_FAMILIES["qwen3_vl"] | change)


_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
_TEXT = {"num_attention_heads": 32, "head_dim": 128, "rope_theta": 5000000, "rope_scaling": _ROPE}
_8B = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
_30B = {
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@pytest.mark.parametrize(
    ("model_type", "text", "hidden", "billions"),
    [("qwen3_vl", _8B, 4096, 8.77), ("qwen3_vl_moe", _30B, 2048, 31.1)],
)
def test_published_sizes(model_type, text, hidden, billions):
    config = {
        "model_type": model_type,
        "text_config": _TEXT | text | {"hidden_size": hidden},
        "vision_config": {"out_hidden_size": hidden},
    }
    assert_builds_at_full_size(config, billions, AutoModelForImageTextToText)
