"""The check's GPU path imports only torch, Triton, numpy, transformers and what those require."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
OURS = {"instep_core", "instep_kernels", "instep_workers"}

# Imports every module of the check, then runs what a model with images and a drafter needs.
SCRIPT = """
import importlib, pkgutil, sys, tempfile
from dataclasses import replace
from pathlib import Path

sys.modules.update(dict.fromkeys(sys.argv[1:]))
import instep_workers.check as check

for module in pkgutil.walk_packages(check.__path__, "instep_workers.check."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)

import torch
from instep_kernels.comparisons import CASES, compare
from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check import exactness, kernels, speed
from instep_workers.check.models.llama_8b import LLAMA_8B
from instep_workers.check.models.pairs import PAIRS
from tests.support.gpus import blind_backend, no_kernels, start_on

backend = GpuBackend(torch.device("cpu"))
assert compare(CASES["embedding/Q4_K"], backend).passed
kernels.check_sampling(backend, kernels.SAMPLE_REQUESTS["noise"], rows=1, vocab=99)
with tempfile.TemporaryDirectory() as folder, no_kernels():
    target, draft = PAIRS["model-vision"](Path(folder))
    driver, _ = start_on(blind_backend(), target, draft=str(draft), quantize="q8_0", step_tokens=1)
    assert driver.generate([5], replace(exactness.GREEDY, max_tokens=2)).tokens == [5, 5]
    tiny = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    print(speed.measure_speed(blind_backend(), LLAMA_8B | tiny, "Q4_K"))
"""


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def required_by(*roots):
    found, pending = set(), list(roots)
    while pending:
        if (name := canonical(pending.pop())) not in found:
            found.add(name)
            try:
                needs = metadata.requires(name) or ()
            except metadata.PackageNotFoundError:  # It is for another platform.
                continue
            pending += (re.match(r"[\w.-]+", need)[0] for need in needs if "extra ==" not in need)
    return found


def test_no_extension_and_no_other_package_is_needed():
    present = required_by("torch", "triton", "numpy", "transformers") - {"typer"}
    hidden = {
        module
        for module, names in metadata.packages_distributions().items()
        if not present & set(map(canonical, names)) and module not in sys.stdlib_module_names
    }
    hidden = hidden - OURS - {"tests"} | {"instep", "instep_kernels.cpu._native"}
    assert {"ray", "typer", "gguf", "llguidance", "grpc", "psutil", "PIL", "xformers"} <= hidden
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, *hidden],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1", "TQDM_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "tokens/s" in result.stdout and "Loading weights" not in result.stderr
