"""Adapters on the GPU back end: whole models, and graphs that outlive their adapters."""

import torch

from instep_kernels.batch import NO_SLOT
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels.launch import redirected
from instep_workers.check.models.text import save_model
from tests.support.adapted import adapted_logits, load, random_adapter, stepper


def test_a_graph_serves_an_adapter_that_comes_after_it(device, tmp_path):
    model = save_model(tmp_path, "llama", num_hidden_layers=1, tie_word_embeddings=True)
    loaded, backend = load(model, GpuBackend(device, attention="triton"))
    slots, step, launched = loaded.adapters, stepper(loaded, backend), set()

    def note(launch):
        launched.add(launch.kernel.__name__)
        launch.start()

    with redirected(note):
        bare = step(None)
    assert not launched & {"shrink_rows", "expand_rows"}
    assert torch.equal(step(NO_SLOT), bare) and torch.equal(step(NO_SLOT), bare)
    captures, replays = backend.gpu.captures, backend.gpu.replays

    weights = random_adapter(slots.modules)
    slots.install(5, slots.prepare(weights))
    found = step(5)
    assert (backend.gpu.captures, backend.gpu.replays) == (captures, replays + 1)
    assert (found - adapted_logits(*load(model), weights)).abs().max() < 1e-3
    assert (found - bare).abs().max() > 0.1
