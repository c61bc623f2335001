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
from instep_kernels.gpu.attention.library import Library, Site, UnusableError
from instep_kernels.gpu.attention.xformers import XformersDecoding, XformersEncoder

_log = logging.getLogger(__name__)

Role = Literal["paged", "decoding", "encoder"]
Trial = Callable[[Library, Site, Role], str | None]
"""Runs a library at a site, and says what went wrong."""


@dataclass(frozen=True, slots=True)
class Entry:
    package: Attention
    open: Callable[[tuple[int, int]], Library]
    allowed_by: tuple[Attention, ...]
    """The values of `--attention` that leave it in use."""
    otherwise: str = "triton"
    exact: bool = True


TABLE: Mapping[Role, Entry] = {
    "paged": Entry("flash-attn", FlashAttention, ("auto", "flash-attn")),
    "decoding": Entry(
        "xformers", XformersDecoding, ("auto", "xformers"), "the paged kernel", exact=False
    ),
    "encoder": Entry("xformers", XformersEncoder, ("auto", "xformers", "flash-attn")),
}
# An encoder's own shape is met with the first image, long after the fingerprint is made.
ANY_ENCODER = Site(
    query_heads=4, heads=4, head_size=64, dtype=torch.float32, bidirectional=True, encoder=True
)


class AttentionTable:
    """A site's kernel is chosen when a step first reaches it, and never changes."""

    def __init__(
        self,
        capability: tuple[int, int] | None,
        trial: Trial,
        forced: Attention,
        numerics: Numerics,
        table: Mapping[Role, Entry] = TABLE,
    ) -> None:
        if forced == "xformers" and numerics == "exact":
            raise ConfigError(
                "--attention xformers cannot serve exact numerics, since its paged kernel takes "
                "only decoding steps. Add --numerics fast, or leave --attention out."
            )
        self._trial, self._forced = trial, forced
        self._entries = {r: e for r, e in table.items() if e.exact or numerics == "fast"}
        self._libraries: dict[Role, Library] = {}
        self._absences: dict[Role, str] = {}
        self._objections: dict[tuple[Role, Site], str | None] = {}
        self._failures: list[tuple[Attention, Site]] = []
        self._sites: dict[KvLayer, Site] = {}
        for role, entry in self._entries.items():
            try:
                if forced not in entry.allowed_by:
                    raise UnusableError(f"--attention is {forced}")
                if capability is None:
                    raise UnusableError("the device is not a GPU")
                self._libraries[role] = entry.open(capability)
            except UnusableError as error:
                self._absences[role] = str(error)
                if role != "encoder":
                    self._refuse_if_forced(role, "any model", str(error))

    @property
    def reads_tables(self) -> bool:
        return "paged" in self._libraries or "decoding" in self._libraries

    @property
    def needs_even_strides(self) -> bool:
        return "decoding" in self._libraries

    def library_for(self, layer: KvLayer, site: Site, *, decoding: bool) -> Library | None:
        """None stands for our own kernel."""
        if site.encoder:
            # Whatever serves it must follow from the fingerprint, so it gets no trial of its own.
            library = (
                None if self._objection("encoder", ANY_ENCODER) else self._libraries["encoder"]
            )
            return library if library and not library.objection(site) else None
        self._sites.setdefault(layer, site)
        # Both are settled in the first step, which no graph is capturing.
        able = [role for role in self._paged_roles if not self._objection(role, site)]
        if decoding and "decoding" in able:
            return self._libraries["decoding"]
        return self._libraries["paged"] if "paged" in able else None

    def settle(self, layers: Collection[CacheLayer], *, images: bool) -> object:
        """What decides the choices, for the fingerprint, once a step has reached these layers."""
        for layer, site in self._sites.items():
            if layer in layers:
                for role in self._paged_roles:
                    self._refuse_if_forced(
                        role, f"this model's {site}", self._objection(role, site)
                    )
        if images:
            self._refuse_if_forced("encoder", "images", self._objection("encoder", ANY_ENCODER))
        roles: list[Role] = [*self._paged_roles, "encoder"] if images else self._paged_roles
        versions = {
            role: self._libraries[role].version for role in roles if role in self._libraries
        }
        # What serves only a drafter can change no answer.
        own = {site for layer, site in self._sites.items() if layer in layers}
        foreign = set(self._sites.values()) - own
        failed = (f"{name} for {site}" for name, site in self._failures if site not in foreign)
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

    def _objection(self, role: Role, site: Site) -> str | None:
        if (role, site) not in self._objections:
            self._objections[role, site] = self._examine(role, site)
        return self._objections[role, site]

    def _examine(self, role: Role, site: Site) -> str | None:
        entry, library, level = self._entries[role], self._libraries.get(role), logging.INFO
        objection = library.objection(site) if library else self._absences[role]
        if library and not objection and (objection := self._trial(library, site, role)):
            self._failures.append((entry.package, site))
            level = logging.WARNING
        subject = "image encoders" if site.encoder else f"{site} ({role})"
        if library and not objection:
            choice = f"{entry.package} {library.version}, which passed its start-up check"
        else:
            choice = f"{entry.otherwise}, and not {entry.package}, since {objection}"
        _log.log(level, "Attention for %s: %s", subject, choice)
        return objection
