"""A miswired head still gives right answers, so its logits are compared with other code's."""

import importlib.util
import json
import sys
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

from instep_workers.check.models.heads import add_mtp, save_eagle3
from tests.support.eagle3_reference import Eagle3Reference
from tests.support.engines import SMALL_VOCAB, random_prompt
from tests.support.models import save_random_model
from tests.support.proposals import assert_agree, drafting_engine, mtp_tensors, record
from tests.support.vision import SMALL_IMAGE_TOKEN, VisionOracle, image_prompt

PROMPT = random_prompt(29, vocab=SMALL_IMAGE_TOKEN)
QWEN3 = {"model_type": "qwen3"}
SLIDING = {
    **QWEN3,
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 11,
}
# How the head is saved, and the layers whose inputs that means in a target of 8.
SPECULATORS = {
    "plain": ({"ids": (5, 1, 3), "table": True}, (5, 1, 3)),
    "residual": ({"ids": None, "norm_before_residual": True}, (2, 4, 5)),
    "before_fc": ({"norm_before_fc": True, "layer": QWEN3}, (2, 0, 1)),
    "each_and_output": ({"fc_norm": True, "norm_output": True}, (2, 0, 1)),
}
EAGLE3 = {
    **SPECULATORS,
    "original": ({"layout": "original"}, (2, 4, 5)),
    "specforge": ({"layout": "specforge", "ids": (0, 3, 5)}, (1, 4, 6)),
    "sliding": ({"layer": SLIDING}, (2, 0, 1)),
    "narrow": ({"table": True, "layer": {"hidden_size": 48}, "target_hidden_size": 72}, (2, 0, 1)),
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return save_random_model(folder, vocab_size=SMALL_VOCAB, num_hidden_layers=8)


def proposals_of(target, draft, prompt=PROMPT, images=(), **settings):
    driver = drafting_engine(target, draft, dtype="float32", **settings)
    answer, proposals = record(driver, prompt, images=images)
    assert answer.accepted and answer.rejected
    return proposals


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def computed(model, proposal, **options):
    ids = torch.tensor([proposal.items[: proposal.known]])
    return model(ids, output_hidden_states=True, use_cache=False, **options)


def plain_eagle3(target, draft, layers):
    model, head = load(target), Eagle3Reference(draft)
    table = head.tensors.get("embed_tokens", model.get_input_embeddings().weight)

    def logits(proposal):
        states = computed(model, proposal).hidden_states
        return head.logits([states[i][0] for i in layers], table[proposal.items])

    return logits


@pytest.mark.parametrize("case", EAGLE3)
def test_eagle3_equals_plain_torch(deep, tmp_path, case):
    settings, layers = EAGLE3[case]
    draft = save_eagle3(tmp_path / "head", deep, **settings)
    assert_agree(proposals_of(deep, draft), plain_eagle3(deep, draft, layers))


def test_eagle3_layers_can_be_chosen_and_are_logged(deep, tmp_path, caplog):
    draft = save_eagle3(tmp_path / "head", deep, "specforge", (0, 3, 5))
    proposals = proposals_of(deep, draft, draft_layers=(0, 3, 5))
    assert_agree(proposals, plain_eagle3(deep, draft, (0, 3, 5)))
    assert "inputs of layers 0, 3, 5" in caplog.text


@pytest.mark.parametrize("table", [False, True])
def test_eagle3_reads_an_image_or_its_stand_in(vision_model, tmp_path, table):
    target = vision_model("gemma4")
    draft = save_eagle3(tmp_path / "head", target, table=table)
    tokens, images = image_prompt("gemma4", text=4)
    oracle, head = VisionOracle(target), Eagle3Reference(draft)

    def logits(proposal):
        ids = torch.tensor([[i if i >= 0 else SMALL_IMAGE_TOKEN for i in proposal.items]])
        in_image = ids.new_tensor([[item < 0 for item in proposal.items]]).bool()
        states = oracle.model(
            input_ids=ids,
            mm_token_type_ids=in_image.long(),
            output_hidden_states=True,
            **oracle._inputs(images),
        ).hidden_states
        padded = ids.masked_fill(in_image, 0)[0]
        embeddings = head.tensors["embed_tokens"][padded] if table else states[0][0]
        return head.logits([states[i][0, : proposal.known] for i in (2, 0, 1)], embeddings)

    assert_agree(proposals_of(target, draft, tokens, images)[:6], logits)


@pytest.mark.peers
@pytest.mark.parametrize("case", SPECULATORS)
def test_eagle3_equals_speculators(deep, tmp_path, case, monkeypatch):
    if not importlib.util.find_spec("speculators"):
        pytest.skip("put speculators 0.9.0 on PYTHONPATH")
    if not importlib.util.find_spec("datasets"):
        # It is large, and only reads training data.
        monkeypatch.setitem(sys.modules, "datasets", Mock())
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    settings, layers = SPECULATORS[case]
    draft = save_eagle3(tmp_path / "head", deep, **settings)
    config = Eagle3SpeculatorConfig(**json.loads((draft / "config.json").read_text()))
    config.transformer_layer_config._attn_implementation = "eager"
    model, head = load(deep), Eagle3DraftModel(config).eval()
    borrowed = {"embed_tokens.weight": model.get_input_embeddings().weight}
    loaded = head.load_state_dict(borrowed | load_file(draft / "model.safetensors"), strict=False)
    assert not loaded.unexpected_keys
    assert all(name.startswith("verifier_") for name in loaded.missing_keys)
    steps, widen = [], Eagle3Reference(draft).widen
    head.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output))

    def logits(proposal):
        # Its training pass feeds each row's own output back, beside the tokens that follow.
        ids = torch.tensor([proposal.items])
        states = model(ids[:, :-1], output_hidden_states=True).hidden_states
        joined = torch.cat([states[i] for i in layers], -1)
        with torch.compiler.set_stance("force_eager"):
            head(joined, ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=proposal.depth + 1)
        return widen(steps[-1][0, proposal.known - 1])

    assert_agree(proposals_of(deep, draft), logits)


def test_mtp_equals_transformers(tmp_path):
    # transformers copies the kind of the last layer, which is full attention in published models.
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    target = add_mtp(save_random_model(tmp_path, "qwen3_5", vocab_size=SMALL_VOCAB, **kinds))
    model = load(target)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel(model, 1).eval()
    head.layers[0].load_state_dict(mtp_tensors(target))

    def logits(proposal):
        hidden = computed(model, proposal).hidden_states[-1]
        for end in range(proposal.known + 1, len(proposal.items) + 1):
            ids = torch.tensor([proposal.items[1:end]])
            positions = torch.arange(1, end).expand(1, 1, -1)
            out = head.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
            hidden = torch.cat([hidden, out], 1)
        return head.shared_head(out)[0, 0]

    assert_agree(proposals_of(target, "mtp"), logits)


@pytest.mark.parametrize("pair", ["assistant-sliding", "assistant-vision"])
@pytest.mark.parametrize("length", [6, 29])
def test_the_assistant_equals_transformers(saved_pair, pair, length):
    target, draft = saved_pair(pair)
    model, head = load(target), Gemma4AssistantForCausalLM.from_pretrained(draft).eval()
    window = model.config.get_text_config().sliding_window

    def logits(proposal):
        out = computed(model, proposal, return_shared_kv_states=True)
        hidden, shared = out.hidden_states[-1][:, -1:], dict(out.shared_kv_states)
        # What a sliding cache keeps between steps.
        shared["sliding_attention"] = [x[:, :, 1 - window :] for x in shared["sliding_attention"]]
        for token in proposal.items[proposal.known :]:
            embedding = model.get_input_embeddings()(torch.tensor([[token]]))
            step = head(
                inputs_embeds=torch.cat([embedding, hidden], -1),
                position_ids=torch.tensor([[proposal.known]]),
                shared_kv_states=shared,
            )
            hidden, row = step.last_hidden_state, step.logits[0, 0]
        # Tokens outside the chosen clusters all get the lowest logit.
        return row.masked_fill(row == row.min(), -torch.inf) if head.masked_embedding else row

    assert_agree(proposals_of(target, draft, PROMPT[:length]), logits)
