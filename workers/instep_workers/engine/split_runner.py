"""Executes a step plan on a model whose first layers are on the CPU, and the rest on a GPU."""

from dataclasses import replace

from instep_kernels.ops import Backend, Program
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.image_encoder import ImageEncoder
from instep_workers.engine.model_runner import Runner, build_batch, without_embeddings
from instep_workers.engine.plan import StepPlan


class SplitRunner(Runner):
    """The runner for two pipeline stages in one process.

    It runs one step at a time. The CPU's stage needs every token on the host, and would read its
    weights twice if the sequences were divided among two steps.
    """

    def __init__(
        self,
        *,
        host: Backend,
        host_program: Program,
        backend: Backend,
        program: Program,
        encoder: ImageEncoder | None,
    ) -> None:
        self._host, self._host_program = host, host_program
        self._backend, self._program = backend, program
        self.encoder = encoder

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        batch = build_batch(plan, self.encoder)
        # A GPU's program copies an array into pinned memory before it returns. So the CPU may
        # overwrite this one with a prompt's next chunk while the GPU still works on the last.
        hidden = self._host_program(batch)[0].numpy()
        logits = self._program(replace(without_embeddings(batch), inputs=(hidden,)))[0]
        return self._backend.sample(logits, requests) if requests else []

    def ops_run(self) -> int:
        return self._host.ops_run() + self._backend.ops_run()
