"""Eagle3 as its paper has it, in plain torch and with no cache: slot t pairs state t with
token t + 1, and stands at position t."""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu


class Eagle3Reference:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.layer = self.config.get("transformer_layer_config", self.config)
        pickled = folder / "pytorch_model.bin"
        saved = torch.load(pickled) if pickled.exists() else load_file(folder / "model.safetensors")
        self.tensors = {
            name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight"): tensor
            for name, tensor in saved.items()
        }

    def logits(self, states, embeddings, positions=None):
        """`states` has the chosen layers' inputs up to the last computed item, and `embeddings`
        a row for every item, guesses included. Returns logits by the target's ids.

        With M-RoPE, `positions` has each item's position for each rotary pair."""
        if self.config.get("fc_norm"):
            states = [self._norm(x, f"fc_norm.{i}") for i, x in enumerate(states)]
        joined = torch.cat(states, 1)
        if self.config.get("norm_before_fc"):
            joined = self._norm(joined, "input_norm")
        features = linear(joined, self.tensors["fc"])
        while len(features) < len(embeddings):
            raw = self._decode(features, embeddings[1 : len(features) + 1], positions)[-1:]
            out = self._norm(raw, "norm")
            features = torch.cat([features, out if self.config.get("norm_output") else raw])
        return self.widen(linear(out[0], self.tensors["lm_head"]))

    def widen(self, logits):
        members = self.tensors["t2d"]
        return torch.full(members.shape, -torch.inf).masked_scatter(members, logits)

    def _norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.tensors[name], self.layer["rms_norm_eps"])

    def _decode(self, features, embeddings, positions):
        weights, size = self.tensors, self.layer["head_dim"]
        normed = self._norm(features, "hidden_norm")
        both = torch.cat([self._norm(embeddings, "input_layernorm"), normed], 1)
        q, k, v = (
            linear(both, weights[f"self_attn.{x}_proj"]).unflatten(1, (-1, size)).transpose(0, 1)
            for x in "qkv"
        )
        if "self_attn.q_norm" in weights:
            q, k = self._norm(q, "self_attn.q_norm"), self._norm(k, "self_attn.k_norm")
        at = torch.arange(len(both))
        places = at[:, None] if positions is None else positions[1 : len(at) + 1]
        angles = places * self.layer["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        turn = torch.polar(torch.ones(()), angles)
        q, k = (
            torch.view_as_real(torch.complex(*x.chunk(2, -1)) * turn).flatten(2) for x in (q, k)
        )
        distance = at[:, None] - at
        seen = (distance >= 0) & (distance < self.layer.get("sliding_window", len(at)))
        attended = scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = normed if self.config.get("norm_before_residual") else features
        x = x + linear(attended.transpose(0, 1).flatten(1), weights["self_attn.o_proj"])
        inner = self._norm(x, "post_attention_layernorm")
        gate, up = (linear(inner, weights[f"mlp.{name}_proj"]) for name in ("gate", "up"))
        return x + linear(silu(gate) * up, weights["mlp.down_proj"])
