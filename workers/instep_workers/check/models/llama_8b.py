"""Random weights in the shape of Llama 3.1 8B, made as they are read and never saved."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_kernels.comparisons.case import random_blocks
from instep_kernels.ops import Backend
from instep_kernels.quantization.codes import SCHEMES
from instep_workers.check.models.families import Settings
from instep_workers.checkpoint.quantized import Quantized, Weight, bytes_per_weight
from instep_workers.checkpoint.reader import Checkpoint
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.loading.load import LoadedModel
from instep_workers.models.registry import builder_for

LLAMA_8B: Settings = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_DISTINCT_WEIGHTS = 2**22 + 1
_DISTINCT_ROWS = 4099


class RandomWeights(Checkpoint):
    """Every matrix is of one kind: BF16, or a kind of block."""

    def __init__(self, settings: Settings, kind: str = "BF16") -> None:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
        self._settings, self._kind = settings, kind
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._numbers = torch.empty(0)
        self._blocks: dict[torch.Size, Quantized] = {}
        self.bytes_each = bytes_per_weight(kind) if kind in SCHEMES else 2

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def kind(self, name: str) -> str:
        return self._kind if len(self._shapes[name]) > 1 else "BF16"

    def count(self, part: str = "") -> int:
        return sum(shape.numel() for name, shape in self._shapes.items() if part in name)

    def read(self, name: str) -> Weight:
        shape = self._shapes[name]
        if len(shape) == 1:
            return torch.ones(shape)
        if self._kind in SCHEMES:
            if shape not in self._blocks:
                outputs, inputs = shape
                distinct, random = min(outputs, _DISTINCT_ROWS), np.random.default_rng(0)
                rows = random_blocks(self._kind, distinct, inputs, random).rows
                data = np.resize(rows, (outputs, rows.shape[1]))
                self._blocks[shape] = Quantized(self._kind, inputs, data)
            return self._blocks[shape]
        if len(self._numbers) < shape.numel():
            some = torch.randn(_DISTINCT_WEIGHTS, generator=torch.Generator().manual_seed(0)) * 0.02
            self._numbers = some.bfloat16().repeat(math.ceil(shape.numel() / len(some)))
        return self._numbers[: shape.numel()].view(shape)

    def load(self, backend: Backend, config: EngineConfig) -> LoadedModel:
        settings = self._settings
        # Known already, so that no time goes on checksums.
        checksums = dict.fromkeys(self.names, "")
        state = LoadState(checkpoint=self, backend=backend, config=config, checksums=checksums)
        model = builder_for(settings)(AutoConfig.for_model(**settings), WeightLoader(state))
        self._numbers, self._blocks = torch.empty(0), {}
        files = ModelFiles(
            name=config.model, folder=Path(), config=settings, generation_config={}, weight_files=()
        )
        return LoadedModel(model, state.cache_layers, {}, files)
