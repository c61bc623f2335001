"""Log-probabilities from transformers' own models."""

import torch
from transformers import AutoModelForCausalLM


def load_oracle(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_table(oracle, tokens):
    """Every token's log-probability after each prefix."""
    return oracle(torch.tensor([tokens]), use_cache=False).logits[0].double().log_softmax(-1)


def oracle_logprobs(oracle, tokens):
    """The log-probability of each token but the first."""
    return oracle_table(oracle, tokens)[range(len(tokens) - 1), list(tokens[1:])].numpy()
