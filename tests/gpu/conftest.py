"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.triton)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def _patch_the_language_once_for_each_launch():
    """The interpreter does so on every call of a helper, which is most of its time."""
    from triton.runtime import interpreter

    patch_language, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package in patched:
            return None
        patched.add(package)
        return patch_language(function)

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_afresh)
        yield
