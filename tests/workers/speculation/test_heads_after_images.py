"""After an image, heads with M-RoPE draft at the rotary positions that transformers gives."""

import pytest
import torch
from transformers.modeling_layers import MtpLayer

from instep_workers.check.models.heads import add_mtp
from instep_workers.check.models.text import save_target
from tests.support.eagle3_reference import Eagle3Reference
from tests.support.proposals import assert_agree, drafting_engine, mtp_tensors, record
from tests.support.vision import SMALL_IMAGE_TOKEN, VisionOracle, image_prompt
from tests.workers.speculation.test_head_proposals import load, proposals_of

TOKENS, IMAGES = image_prompt("qwen3_vl", text=4)


def read_with_images(oracle, proposal):
    """Each layer's input, the final hidden state, and the positions [axis, item]."""
    ids = torch.tensor([[i if i >= 0 else SMALL_IMAGE_TOKEN for i in proposal.items]])
    kinds, pixels = ids.new_tensor([[i < 0 for i in proposal.items]]), oracle._inputs(IMAGES)
    model, inputs = oracle.model.model, []
    # transformers' own hidden states lack the deepstack features.
    hooks = [
        module.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
        for module in (*model.language_model.layers, model.language_model.norm)
    ]
    last = model(input_ids=ids, mm_token_type_ids=kinds, **pixels).last_hidden_state
    for hook in hooks:
        hook.remove()
    return inputs, last, model.get_rope_index(ids, kinds, pixels["image_grid_thw"])[0][:, 0]


def mtp_logits(folder, model, proposal, embeddings, last, positions):
    text = model.get_decoder()
    block = text.layers[1]
    layer = MtpLayer(text.config, type(block), type(block.input_layernorm), layer_idx=1).eval()
    tensors = mtp_tensors(folder)
    if "mtp_block.mlp.experts.down_proj" not in tensors:
        experts = [f"mtp_block.mlp.experts.{i}" for i in range(text.config.num_experts)]
        gate, up, down = (
            torch.stack([tensors.pop(f"{expert}.{name}_proj.weight") for expert in experts])
            for name in ("gate", "up", "down")
        )
        tensors["mtp_block.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        tensors["mtp_block.mlp.experts.down_proj"] = down
    layer.load_state_dict(tensors)

    hidden = last[:, : proposal.known]
    for end in range(proposal.known + 1, len(proposal.items) + 1):
        angles = text.rotary_emb(hidden, positions[..., None, 1:end])
        out = layer(embeddings[None, 1:end], hidden, angles, None, None, None)[:, -1:]
        hidden = torch.cat([hidden, out], 1)
    return model.lm_head(out)[0, 0]


def test_mtp_with_experts_after_images(saved_pair):
    target, _ = saved_pair("mtp-mrope-vision")
    oracle = VisionOracle(target, processor={"patch_size": 6})

    def logits(proposal):
        inputs, last, positions = read_with_images(oracle, proposal)
        return mtp_logits(target, oracle.model, proposal, inputs[0], last, positions)

    assert_agree(proposals_of(target, "mtp", TOKENS, IMAGES)[:6], logits)


def test_mtp_of_qwen3_next(tmp_path):
    target = add_mtp(save_target(tmp_path, "qwen3_next"))
    model = load(target)

    def logits(proposal):
        ids = torch.tensor(proposal.items)
        last, embeddings = model.model(ids[None]).last_hidden_state, model.model.embed_tokens(ids)
        return mtp_logits(target, model, proposal, embeddings, last, torch.arange(len(ids)))

    driver = drafting_engine(target, "mtp", dtype="float32")
    assert_agree(record(driver, TOKENS[:4])[1][:6], logits)


def test_eagle3_after_images(saved_pair):
    target, draft = saved_pair("eagle3-mrope-vision")
    oracle, head = VisionOracle(target, processor={"patch_size": 6}), Eagle3Reference(draft)
    proposals = proposals_of(target, draft, TOKENS, IMAGES)[:6]

    def logits(proposal, moved=True):
        inputs, _, positions = read_with_images(oracle, proposal)
        states = [inputs[i][: proposal.known] for i in (2, 0, 1)]
        # The axis of each pair, for the sections 4, 3 and 3.
        by_pair = positions[[0, 1, 2] * 3 + [0]].T
        return head.logits(states, inputs[0], by_pair if moved else None)

    assert_agree(proposals, logits)
    with pytest.raises(AssertionError):
        assert_agree(proposals, lambda proposal: logits(proposal, moved=False))
