"""Lets the GPU back end be imported where Triton is not installed, as on a laptop.

A trace runs the code that launches kernels, but never a kernel's body.
"""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any


class _Stub(ModuleType):
    """Any part of Triton. Its attributes, and what it returns when called, are stubs too."""

    def __getattr__(self, name: str) -> "_Stub":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Stub(f"{self.__name__}.{name}")

    def __call__(self, *arguments: object, **options: object) -> "_Stub":
        return self


class _Importer(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _is_triton(name) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: Any) -> None:
        module.__version__ = "0"
        module.knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))


@contextmanager
def stub_if_missing() -> Iterator[None]:
    """Only for the imports inside it: torch must not take the stub for the real Triton."""
    if importlib.util.find_spec("triton"):
        yield
        return
    sys.meta_path.insert(0, importer := _Importer())
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in list(filter(_is_triton, sys.modules)):
            del sys.modules[name]


def _is_triton(module: str) -> bool:
    return module.partition(".")[0] == "triton"
