"""Builds a model from weights that have a shape and a type, but no values."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import text_config
from instep_core.config import EngineConfig
from instep_kernels.ops import Backend
from instep_kernels.quantization.blocks import BLOCK_KINDS, FP8_BLOCK_WEIGHTS, FP8_KIND, Blocks
from instep_workers.checkpoint.mapping import FLOAT_KINDS
from instep_workers.checkpoint.packed import kind_for
from instep_workers.checkpoint.quantization_config import read_quantization
from instep_workers.checkpoint.quantized import FALLBACK_KIND, Quantized, Weight, bytes_per_weight
from instep_workers.checkpoint.reader import FileCheckpoint, is_quantized
from instep_workers.checkpoint.schemes import Scheme
from instep_workers.layers.decoder import Decoder
from instep_workers.layers.rope_settings import choose_factors
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.loading.hf_compat import with_upright_experts, with_usual_names
from instep_workers.loading.source import bad_config, list_entries, read_config
from instep_workers.models.registry import builder_for
from instep_workers.sharding.shard import Ranges, Shard

_KINDS = {"float32": "F32", "float16": "F16"}
_WHOLE_BLOCKS = 128
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(\w+)")
# The families whose experts' gate is not called `gate_proj`.
_GATE_NAMES = {"mixtral": "w1", "lfm2_moe": "w1"}


def build_on_meta(
    files: ModelFiles, config: EngineConfig, shard: Shard, backend: Backend | None
) -> tuple[Decoder, LoadState]:
    """The files' headers say what the tensors are. Where there are none, config.json does."""
    build, settings = builder_for(files.config), read_config(config.model, files.config)
    checkpoint: FileCheckpoint
    if entries := list_entries(files):
        usual = entries if files.gguf else with_upright_experts(with_usual_names(entries))
        checkpoint = FileCheckpoint(usual)
    else:
        checkpoint = _AssumedCheckpoint(files.config, tied=settings.tie_word_embeddings)
    state = LoadState(
        checkpoint=checkpoint,
        backend=backend,
        config=config,
        shard=shard,
        preprocessor=files.preprocessor_config,
    )
    try:
        choose_factors(settings, config.max_context)
        return build(settings, _MetaLoader(state)), state
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise bad_config(config.model, error) from error


class _AssumedCheckpoint(FileCheckpoint):
    """Has whatever a builder asks for, in the precision that config.json gives."""

    def __init__(self, config: Mapping[str, Any], *, tied: bool) -> None:
        super().__init__({})
        both = {**text_config(config), **{k: v for k, v in config.items() if v is not None}}
        self._floats = _KINDS.get(str(both.get("dtype") or both.get("torch_dtype")), "BF16")
        self._absent: tuple[str, ...] = ("lm_head.weight",) if tied else ()
        if "text_config" not in config:
            self._absent += ("model.language_model.",)
        self._gate_name = _GATE_NAMES.get(config["model_type"], "gate_proj")
        self._quantization = read_quantization(config)

    def has(self, name: str) -> bool:
        """Biases that a model may do without are left out: they are a row for each matrix."""
        return not name.endswith(".bias") and not name.startswith(self._absent)

    def kind(self, name: str, shape: Sequence[int] = ()) -> str:
        """Until its shape is known, a tensor is taken to have whole blocks."""
        scheme = self._scheme_of(name.removesuffix(".weight"))
        if scheme and len(shape) != 1:
            return kind_for(scheme, shape[-1] if shape else _WHOLE_BLOCKS)
        return self._floats

    def _scheme_of(self, module: str) -> Scheme | None:
        """Quantisers name experts one by one, so a stack has the scheme of its first expert."""
        if self._quantization is None:
            return None
        stack = _STACKED_EXPERTS.fullmatch(module)
        if stack and self._quantization.layout != "mxfp4":
            module = f"{stack[1]}.0.{stack[2].replace('gate_up_proj', self._gate_name)}"
        return self._quantization.scheme_of(module)


@dataclass(frozen=True, slots=True)
class _MetaQuantized(Quantized):
    """Its data is one byte, broadcast, so converting it only changes its shape."""

    def floats(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(self.shape, dtype=dtype, device="meta")

    def blocks(self, kinds: Collection[str] = BLOCK_KINDS) -> Blocks:
        kind = self.kind if self.kind in kinds else FALLBACK_KIND
        return Blocks(kind, self.inputs, _quantized(kind, self.shape).data)


def _quantized(kind: str, shape: Sequence[int]) -> Quantized:
    row_bytes = round(shape[-1] * bytes_per_weight(kind))
    return _MetaQuantized(kind, shape[-1], np.broadcast_to(np.uint8(0), (*shape[:-1], row_bytes)))


class _MetaLoader(WeightLoader):
    def __contains__(self, name: str) -> bool:
        if isinstance(checkpoint := self._state.checkpoint, _AssumedCheckpoint):
            return checkpoint.has(self._prefix + name)
        return super().__contains__(name)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """On the CPU, since builders compute with these."""
        dtype = FLOAT_KINDS.get(self._use(name, shape), torch.bfloat16)
        return torch.ones((), dtype=dtype).expand(shape)

    def _kind(self, name: str) -> str:
        if isinstance(checkpoint := self._state.checkpoint, _AssumedCheckpoint):
            whole = self._prefix + name
            return checkpoint.kind(whole, self._state.used.get(whole, ()))
        return super()._kind(name)

    def _use(self, name: str, shape: tuple[int, ...]) -> str:
        """An assumed tensor's kind depends on its shape, so that is recorded first."""
        super()._use(name, shape)
        return self._kind(name)

    def _read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: Ranges | None = None,
        columns: Ranges | None = None,
    ) -> Weight:
        kind, cuts = self._kind(name), zip(shape[-2:], (rows, columns), strict=True)
        own = *shape[:-2], *(size if cut is None else sum(map(len, cut)) for size, cut in cuts)
        if is_quantized(kind) and not (kind == FP8_KIND and shape[-1] % FP8_BLOCK_WEIGHTS):
            return _quantized(kind, own)
        return torch.empty(own, dtype=FLOAT_KINDS.get(kind, torch.bfloat16), device="meta")
