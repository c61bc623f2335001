"""Names everything besides the request that decides an answer's bits."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import instep_kernels
import instep_workers


@cache
def _build() -> str:
    """The source of the engine and its kernels, which is the same for every CPU and compiler."""
    digest = hashlib.sha256()
    for package in (instep_workers, instep_kernels):
        folder = Path(str(package.__file__)).parent
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".h", ".cpp"):
                digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


def fingerprint(settings: Mapping[str, object]) -> str:
    described = json.dumps({"build": _build(), **settings}, sort_keys=True, default=str)
    return f"fp_{hashlib.sha256(described.encode()).hexdigest()[:16]}"
