"""Checks a LoRA adapter against a model, cuts out this rank's share, and puts it in a slot."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from instep_core.errors import ConfigError
from instep_kernels.low_rank import MAX_RANK, LowRank, PackedAdapter, Site
from instep_kernels.ops import Backend
from instep_workers.checkpoint.quantized import as_floats, cut_out
from instep_workers.layers.adaptable import Module, Piece, Sites, why_fixed
from instep_workers.layers.dora import dora_gains
from instep_workers.sharding.shard import Ranges

# Classes and versions of transformers put the same text model under different roots.
_ROOTS = re.compile(r"^((model|language_model|text_model|backbone)\.)*")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LARGEST_SCALE = torch.finfo(torch.float32).max


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """One module's part of an adapter, whole, with rows and columns in the checkpoint's order."""

    a: torch.Tensor
    """[rank, inputs]"""
    b: torch.Tensor
    """[outputs, rank]"""
    scale: float
    magnitude: torch.Tensor | None = None
    """DoRA's, for each output."""


@dataclass(frozen=True, slots=True)
class PreparedAdapter:
    """This rank's share of an adapter, on its devices. The memory is freed with it."""

    stages: Sequence[PackedAdapter]

    @property
    def nbytes(self) -> int:
        return sum(stage.nbytes for stage in self.stages)


class StageAdapters:
    """The adaptable matrices that one back end holds of a model."""

    def __init__(self, modules: Mapping[str, Module], backend: Backend) -> None:
        self.modules = modules
        self._pieces: dict[str, list[tuple[Site, Piece]]] = {name: [] for name in self.modules}
        sites: list[Site] = []
        for name, module in self.modules.items():
            for piece in module.pieces:
                first_token = piece.inputs[0].start if piece.inputs else 0
                site = Site(
                    index=len(sites),
                    matrix=piece.matrix,
                    outputs=_count(piece.outputs, module.outputs),
                    inputs=_count(piece.inputs, module.inputs),
                    first_token=first_token if module.lookup else None,
                )
                sites.append(site)
                self._pieces[name].append((site, piece))
        self.sites = Sites(sites, backend.adapter_table(sites))

    def pack(self, weights: Mapping[str, LoraWeights]) -> PackedAdapter:
        updates: dict[Site, LowRank] = {}
        for name, lora in weights.items():
            if pieces := self._pieces[name]:
                whole = _update_of(name, self.modules[name], lora)
                updates |= {site: _share_of(whole, piece) for site, piece in pieces}
        return self.sites.table.pack(updates)


class AdapterSlots:
    """The adapters of one rank's model. A step's rows name them by slot.

    Every rank is given an adapter's whole weights, by the names of transformers' modules.
    """

    def __init__(self, *stages: StageAdapters) -> None:
        """A model that is split with the CPU has two stages."""
        self._stages = stages
        self.modules: Mapping[str, Module] = stages[0].modules if stages else {}
        self._names = {_plain(name): name for name in self.modules}

    def module(self, name: str) -> Module:
        """Under any of transformers' roots. Raises a ConfigError if it cannot be adapted."""
        return self.modules[self._resolve(name)]

    def check(self, weights: Mapping[str, LoraWeights]) -> None:
        """Raises a ConfigError that names a module which cannot be applied."""
        self._checked(weights)

    def prepare(self, weights: Mapping[str, LoraWeights]) -> PreparedAdapter:
        """Slow, and safe from any thread beside steps. It makes the checks of `check`."""
        checked = self._checked(weights)
        return PreparedAdapter([stage.pack(checked) for stage in self._stages])

    def install(self, slot: int, adapter: PreparedAdapter) -> None:
        """Call it between steps, while none in flight names the slot."""
        for stage, packed in zip(self._stages, adapter.stages, strict=True):
            stage.sites.table.put(slot, packed)

    def drop(self, slot: int) -> None:
        """Empties the slot, on the terms of `install`."""
        for stage in self._stages:
            stage.sites.table.put(slot, None)

    def _checked(self, weights: Mapping[str, LoraWeights]) -> dict[str, LoraWeights]:
        """By the model's own names."""
        checked: dict[str, LoraWeights] = {}
        for name, lora in weights.items():
            if (own := self._resolve(name)) in checked:
                raise ConfigError(f"The adapter changes the module {own!r} twice.")
            _check(name, self.modules[own], lora)
            checked[own] = lora
        return checked

    def _resolve(self, name: str) -> str:
        if why := why_fixed(name):
            raise ConfigError(
                f"The adapter changes the module {name!r}, which is not supported: {why}. "
                "Train without it, or merge the adapter into the model."
            )
        if (own := self._names.get(_plain(name))) is None:
            raise ConfigError(
                f"The adapter changes the module {name!r}, but the model has no such linear layer "
                "or embedding. It may be for another base model."
            )
        return own


def _plain(name: str) -> str:
    return _ROOTS.sub("", name).replace(".block_sparse_moe.", ".mlp.")


def _count(own: Ranges | None, whole: int) -> int:
    return whole if own is None else sum(map(len, own))


def _check(name: str, module: Module, lora: LoraWeights) -> None:
    a, b = list(lora.a.shape), list(lora.b.shape)
    rank = a[0] if a else 0
    if a != [rank, module.inputs] or b != [module.outputs, rank]:
        raise ConfigError(
            f"The adapter's matrices for {name!r} have the shapes {a} and {b}; expected "
            f"[rank, {module.inputs}] and [{module.outputs}, rank]. "
            "It may be for another base model."
        )
    if not 1 <= rank <= MAX_RANK:
        raise ConfigError(f"The adapter's rank for {name!r} is {rank}; expected 1 to {MAX_RANK}.")
    tensors = [lora.a, lora.b]
    if lora.magnitude is not None:
        tensors.append(lora.magnitude)
        if (count := lora.magnitude.numel()) != module.outputs:
            raise ConfigError(
                f"The adapter has {count} DoRA magnitudes for {name!r}; expected {module.outputs}."
            )
    if odd := [each.dtype for each in tensors if each.dtype not in _FLOATS]:
        raise ConfigError(
            f"The adapter's weights for {name!r} are of type {odd[0]}; "
            "expected float32, float16 or bfloat16."
        )
    if not (abs(lora.scale) <= _LARGEST_SCALE and all(map(_is_finite, tensors))):
        raise ConfigError(f"The adapter's weights for {name!r} are not all finite.")


def _is_finite(values: torch.Tensor) -> bool:
    """By numpy, since torch would wake its own threads, which then spin on the kernels' cores."""
    if values.dtype == torch.bfloat16:
        return bool((values.view(torch.int16).numpy() & 0x7F80 != 0x7F80).all())
    return bool(np.isfinite(values.detach().numpy()).all())


def _update_of(name: str, module: Module, lora: LoraWeights) -> LowRank:
    update = LowRank(down=lora.a.detach(), up=lora.b.detach(), scale=lora.scale)
    if lora.magnitude is None:
        return update
    gains = dora_gains(module.read(), update.down, update.up, lora.scale, lora.magnitude.detach())
    if not _is_finite(gains):
        raise ConfigError(
            f"With the adapter, {name!r} has a row of zeros, which DoRA cannot scale."
        )
    # The gains follow the matmul's bias, and DoRA's come before it.
    offsets = torch.zeros_like(gains) if module.bias is None else (1 - gains) * module.bias.float()
    return replace(update, affine=torch.stack([gains, offsets]))


def _share_of(whole: LowRank, piece: Piece) -> LowRank:
    affine = whole.affine
    return LowRank(
        down=as_floats(cut_out(whole.down, None, piece.inputs)),
        up=as_floats(cut_out(whole.up, piece.outputs, None)),
        scale=whole.scale,
        affine=None if affine is None else as_floats(cut_out(affine, None, piece.outputs)),
    )
