"""A stand-in for the supervisor, which notes the orders that a router passes on."""

from dataclasses import dataclass, field

from instep_core.errors import NotFoundError


@dataclass
class RecordedControl:
    calls: list = field(default_factory=list)

    async def drain(self, worker_id):
        if worker_id != "w0":
            raise NotFoundError(f"There is no worker {worker_id!r}.", "worker")
        self.calls.append(("drain", worker_id))

    async def scale(self, workers):
        self.calls.append(("scale", workers))

    async def load_weights(self, source):
        self.calls.append(("load_weights", source))
