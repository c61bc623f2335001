"""The MTP layer of DeepSeek and GLM, which their checkpoints number after the model's own."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.models.heads import add_numbered_mtp
from instep_workers.loading.load import load_model
from tests.support.engines import SMALL_VOCAB, fresh_engine, random_prompt
from tests.support.family_checks import edited_copy
from tests.support.models import save_random_model
from tests.support.proposals import BIASED, assert_agree, drafting_engine, record
from tests.workers.speculation.test_head_proposals import computed, load

PROMPT = random_prompt(29)
_OWN = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head.norm": "post_norm"}


def transformers_head(model, target):
    """Loaded by hand, since transformers looks for the layer under its published number."""
    saved = load_file(target / "model.safetensors")
    saved = {n.removeprefix("model.layers.2."): t for n, t in saved.items() if ".layers.2." in n}
    weights = {f"{to}.weight": saved.pop(f"{name}.weight") for name, to in _OWN.items()}
    gate, up, down = (
        torch.stack([saved.pop(f"mlp.experts.{i}.{part}_proj.weight") for i in range(6)])
        for part in ("gate", "up", "down")
    )
    saved |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    del saved["embed_tokens.weight"], saved["shared_head.head.weight"]
    head = MtpModel(model, 1).eval()
    head.layers[0].load_state_dict(weights | {f"mtp_block.{n}": t for n, t in saved.items()})
    return head


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_it_equals_transformers_and_changes_no_answer(tmp_path, family):
    target = save_random_model(tmp_path, family, vocab_size=SMALL_VOCAB)
    model = load(target)
    head = transformers_head(model, add_numbered_mtp(target))

    def logits(proposal):
        hidden = computed(model, proposal).hidden_states[-1]
        for end in range(proposal.known + 1, len(proposal.items) + 1):
            ids, positions = torch.tensor([proposal.items[1:end]]), torch.arange(1, end)[None]
            out = head.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
            hidden = torch.cat([hidden, out], 1)
        return head.shared_head(out)[0, 0]

    answer, proposals = record(drafting_engine(target, "mtp", dtype="float32"), PROMPT)
    assert_agree(proposals, logits)
    assert answer.bits == fresh_engine(target, dtype="float32").generate(PROMPT, BIASED).bits


def test_only_a_declared_layer_may_go_unused(tmp_path):
    target = save_random_model(tmp_path / "target", "glm4_moe", vocab_size=SMALL_VOCAB)
    with pytest.raises(ConfigError, match="needs the tensors of an MTP layer"):
        drafting_engine(target, "mtp")
    denied = edited_copy(add_numbered_mtp(target), tmp_path / "x", {"num_nextn_predict_layers": 0})
    with pytest.raises(ConfigError, match=r"hold 'model\.layers\.2\."):
        load_model(EngineConfig(model=str(denied)), CpuBackend())
