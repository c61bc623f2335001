"""The one table that says which kernel serves a layer's attention."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from instep_core.config import Attention, Numerics
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import CacheLayer, KvLayer
from instep_kernels.gpu.attention.flash import FlashAttention
from instep_kernels.gpu.attention.library import AttentionLibrary, AttentionSpec, UnusableError
from instep_kernels.gpu.attention.xformers import XformersDecoding, XformersEncoder

_log = logging.getLogger(__name__)

Role = Literal["paged", "decoding", "encoder"]
StartupCheck = Callable[[AttentionLibrary, AttentionSpec, Role], str | None]
"""Runs a library on a kind of layer, and says what went wrong."""


@dataclass(frozen=True, slots=True)
class LibraryEntry:
    """The library that may serve one role, and when it is allowed to."""

    package: Attention
    open: Callable[[tuple[int, int]], AttentionLibrary]
    allowed_by: tuple[Attention, ...]
    """The values of `--attention` that leave it in use."""
    exact: bool = False
    """Whether it serves exact numerics too. No paged one does: none folds runs of keys as we do."""


TABLE: Mapping[Role, LibraryEntry] = {
    "paged": LibraryEntry("flash-attn", FlashAttention, ("auto", "flash-attn")),
    "decoding": LibraryEntry("xformers", XformersDecoding, ("auto", "xformers")),
    "encoder": LibraryEntry(
        "xformers", XformersEncoder, ("auto", "xformers", "flash-attn"), exact=True
    ),
}
# An encoder's own shape is met with the first image, long after the fingerprint is made.
ANY_ENCODER = AttentionSpec(
    query_heads=4, heads=4, head_size=64, dtype=torch.float32, bidirectional=True, encoder=True
)


class AttentionTable:
    """The choice of attention kernel for each kind of layer.

    A kernel is chosen when a step first reaches such a layer, and never changes.
    """

    def __init__(
        self,
        capability: tuple[int, int] | None,
        check: StartupCheck,
        forced: Attention,
        numerics: Numerics,
        table: Mapping[Role, LibraryEntry] = TABLE,
    ) -> None:
        if forced in ("flash-attn", "xformers") and numerics == "exact":
            raise ConfigError(
                f"--attention {forced} needs --numerics fast: it adds up keys in its own order, "
                "so it cannot give the bits of exact numerics. Add --numerics fast, or leave "
                "--attention out."
            )
        self._check, self._forced = check, forced
        self._entries = {r: e for r, e in table.items() if e.exact or numerics == "fast"}
        self.libraries: dict[Role, AttentionLibrary] = {}
        self._absences: dict[Role, str] = {}
        self._objections: dict[tuple[Role, AttentionSpec], str | None] = {}
        self._failures: list[tuple[Attention, AttentionSpec]] = []
        self._specs: dict[KvLayer, AttentionSpec] = {}
        for role, entry in self._entries.items():
            try:
                if forced not in entry.allowed_by:
                    raise UnusableError(f"--attention is {forced}")
                if capability is None:
                    raise UnusableError("the device is not a GPU")
                self.libraries[role] = entry.open(capability)
            except UnusableError as error:
                self._absences[role] = str(error)
                if role != "encoder":
                    self._refuse_if_forced(role, "any model", str(error))

    @property
    def reads_tables(self) -> bool:
        return "paged" in self.libraries or "decoding" in self.libraries

    @property
    def needs_even_strides(self) -> bool:
        return "decoding" in self.libraries

    def library_for(
        self, layer: KvLayer, spec: AttentionSpec, *, decoding: bool
    ) -> AttentionLibrary | None:
        """None stands for our own kernel."""
        if spec.encoder:
            # Whatever serves it must follow from the fingerprint, so it gets no check of its own.
            library = None if self._objection("encoder", ANY_ENCODER) else self.libraries["encoder"]
            return library if library and not library.objection(spec) else None
        self._specs.setdefault(layer, spec)
        # Both are settled in the first step, which no graph is capturing.
        able = [role for role in self._paged_roles if not self._objection(role, spec)]
        # flash-attn does not split a decoding step's keys, and our own kernel does.
        role: Role = "decoding" if decoding and self._forced != "flash-attn" else "paged"
        return self.libraries[role] if role in able else None

    def settle(self, layers: Collection[CacheLayer], *, images: bool) -> object:
        """What decides the choices, for the fingerprint, once a step has reached these layers."""
        for layer, spec in self._specs.items():
            if layer in layers:
                for role in self._paged_roles:
                    self._refuse_if_forced(
                        role, f"this model's {spec}", self._objection(role, spec)
                    )
        if images:
            self._refuse_if_forced("encoder", "images", self._objection("encoder", ANY_ENCODER))
        roles: list[Role] = [*self._paged_roles, "encoder"] if images else self._paged_roles
        versions = {role: self.libraries[role].version for role in roles if role in self.libraries}
        # What serves only a drafter can change no answer.
        own = {spec for layer, spec in self._specs.items() if layer in layers}
        foreign = set(self._specs.values()) - own
        failed = (f"{name} for {spec}" for name, spec in self._failures if spec not in foreign)
        return {"packages": versions, "failed": sorted(failed)}

    @property
    def _paged_roles(self) -> list[Role]:
        return [role for role in self._entries if role != "encoder"]

    def _refuse_if_forced(self, role: Role, what: str, objection: str | None) -> None:
        if objection and self._entries[role].package == self._forced:
            raise ConfigError(
                f"--attention {self._forced} cannot serve {what}: {objection}. Leave it out, or "
                "use --attention triton."
            )

    def _objection(self, role: Role, spec: AttentionSpec) -> str | None:
        if (role, spec) not in self._objections:
            self._objections[role, spec] = self._examine(role, spec)
        return self._objections[role, spec]

    def _examine(self, role: Role, spec: AttentionSpec) -> str | None:
        entry, library, level = self._entries[role], self.libraries.get(role), logging.INFO
        objection = library.objection(spec) if library else self._absences[role]
        if library and not objection and (objection := self._check(library, spec, role)):
            self._failures.append((entry.package, spec))
            level = logging.WARNING
        subject = "image encoders" if spec.encoder else f"{spec} ({role})"
        if library and not objection:
            choice = f"{entry.package} {library.version}, which passed its start-up check"
        else:
            choice = f"triton, and not {entry.package}, since {objection}"
        _log.log(level, "Attention for %s: %s", subject, choice)
        return objection
