"""The engine id: a name for everything on a worker that decides an answer's bits."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path

NUMERICS_VERSION = 2
"""Raise it with any change to the arithmetic or the noise. The golden bits fail until you do."""


def engine_id(settings: Mapping[str, object]) -> str:
    described = json.dumps({"numerics": NUMERICS_VERSION, **settings}, sort_keys=True, default=str)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


@cache
def source_digest(package: str) -> str:
    """A hash of a package's Python and C++ source."""
    spec = find_spec(package)
    assert spec and spec.origin, package
    digest = hashlib.sha256()
    for path in sorted(Path(spec.origin).parent.rglob("*")):
        if path.suffix in (".py", ".h", ".cpp"):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()
