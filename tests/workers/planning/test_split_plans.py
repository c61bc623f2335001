"""Plans count drafters and images, and split a model that is larger than its GPU."""

import pytest

from instep_core.checkpoint.model_outline import model_outline
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_workers.check.models.pairs import PAIRS
from instep_workers.models.registry import check_supported
from instep_workers.planning import report
from instep_workers.planning.gpus import GPUS
from instep_workers.planning.planner import Planner
from tests.support.plans import GIB, LLAMA_8B, planner
from tests.support.sparse_models import save_gemma_31b

PARTS = ("weight", "step", "graph", "drafter", "image", "spare", "overhead", "free")
# 14 GiB of weights, in layers of 3 GiB and two embeddings of 1 GiB.
WIDE = LLAMA_8B | {"num_hidden_layers": 4, "intermediate_size": 9 * 14336}


def planner_for(gpu, model, **settings):
    config = EngineConfig(model=str(model), device="cuda", **settings)
    with model_outline(config.model, None, check_supported, config.mmproj) as files:
        return Planner(files, config, GPUS[gpu]), config


def test_gemma_4_31b_in_q8_0_fits_16_gb_with_eagle3_and_a_projector(tmp_path):
    model, projector, head = save_gemma_31b(tmp_path)
    plans, config = planner_for("rtx-4080", model, mmproj=str(projector), draft=str(head))
    plan = plans.as_served()
    assert plan.fits and plan.max_context >= 4096 and 10 < plan.gpu_layers < 25
    assert not plans.plan(1, 1, plan.gpu_layers + 1).fits
    assert sum(getattr(plan, f"{part}_bytes") for part in PARTS) == plan.usable_bytes < 16 * GIB

    # Every file is on one side or the other, and the tied embeddings are on both.
    files = model.stat().st_size + projector.stat().st_size + 262144 * 5376 * 34 // 32
    assert plan.weight_bytes + plan.host_weight_bytes == pytest.approx(files, rel=0.01)
    assert plan.drafter_bytes > (head / "model.safetensors").stat().st_size > GIB
    # At least the activations of the encoder's MLP, for 256 tokens of nine patches.
    assert plan.image_bytes > 256 * 9 * 4304 * 4
    assert plan.host_cache_bytes > plan.free_bytes > plan.spare_bytes == 0

    text = report.as_text(config, GPUS["rtx-4080"], plan, None)
    assert f"fits on 1 x rtx-4080 (--gpu-layers {plan.gpu_layers})" in text
    for words in ("A step of 512", "Drafter", "Encoding an image", "In host memory"):
        assert words in text


def test_a_longer_context_moves_layers_to_the_cpu_only_when_asked():
    def gpu_layers(**settings):
        return planner(WIDE, "rtx-4080", step_tokens=16, **settings).gpu_layers()

    roomy = {"gpu_memory_fraction": 1.0, "max_context": 131072}
    assert gpu_layers() == 3
    assert gpu_layers(**roomy) is None
    assert gpu_layers(**roomy, gpu_layers="auto") == 3
    assert gpu_layers(gpu_layers=4) is None
    assert gpu_layers(gpu_memory_fraction=0.2) is None


@pytest.mark.parametrize("pair", ["mtp-hybrid", "assistant-vision", "model-dense", "ngram-dense"])
def test_every_kind_of_drafter_is_counted(tmp_path, pair):
    target, draft = PAIRS[pair](tmp_path)
    plans, _ = planner_for("l4", target, draft=str(draft), step_tokens=4)
    for plan in (plans.plan(2), plans.plan(1, 1, plans.layers - 1)):
        assert plan.fits and bool(plan.drafter_bytes) == (draft != "ngram")


def test_an_mtp_layer_cannot_be_planned_from_a_configuration():
    with pytest.raises(ConfigError, match="--draft mtp needs the weights of any on this machine"):
        planner(WIDE, draft="mtp").plan(1)
