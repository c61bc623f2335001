"""What a router tells the others of its release. Other versions read it, so it only grows."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Self


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterCard:
    id: str
    revision: str
    """Equal for routers that use the same workers."""
    host: str
    http_port: int
    grpc_port: int
    certificate: str = ""
    """Its own, as PEM, if it has TLS."""
    canary_share: float = 0.0
    """0 for a stable router."""
    workers: tuple[str, ...] = ()
    """Those that are ready. A draining router lists none."""
    in_service: bool = False
    """Whether it tells load balancers that it is ready."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        given = json.loads(text)
        known = {field.name: given[field.name] for field in fields(cls) if field.name in given}
        known["workers"] = tuple(known.get("workers", ()))
        return cls(**known)
