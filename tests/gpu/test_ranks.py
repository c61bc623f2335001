"""Two ranks of Triton kernels under the interpreter, with gloo where GPUs would use NCCL."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check.driver import GREEDY
from instep_workers.check.models.text import random_prompt, save_model
from tests.support.engines import fresh_engine
from tests.support.ranks import PIPELINE, TENSOR, Groups


@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL needs a GPU for each rank")
def test_stages_and_slices_answer_as_one_cpu_rank(tmp_path):
    prompt, sampling = random_prompt(3), replace(GREEDY, max_tokens=3)
    small = {"cache_tokens": 32, "max_context": 16, "step_tokens": 3, "max_running": 1}
    backend = partial(GpuBackend, torch.device("cpu"))
    with closing(Groups()) as groups:
        for layers, layout in ((1, TENSOR), (2, PIPELINE)):
            model = save_model(tmp_path / str(layers), "llama", num_hidden_layers=layers)
            driver = groups.engine(model, backend=backend, **small, **layout)
            ours, theirs = (d.generate(prompt, sampling) for d in (driver, fresh_engine(model)))
            assert groups.close_engines() == []
            assert (ours.error, ours.tokens) == (None, theirs.tokens)
            found, wanted = ([score.logprob for score in a.scores] for a in (ours, theirs))
            assert found == pytest.approx(wanted, abs=0.01)
