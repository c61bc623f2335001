"""Calls on adapters, and a scripted worker that pulls them as a real one does."""

import hashlib
from dataclasses import replace

from instep_core.messages import Ack, AdapterContent, Job, LoadAdapter
from tests.support.fake_worker import FakeWorker

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def load(http, name, source, **more):
    return http.post(LOAD, json={"lora_name": name, "lora_path": str(source), **more})


def unload(http, name):
    return http.post(UNLOAD, json={"lora_name": name})


def listed(http):
    """Each adapter's fingerprint, by name."""
    models = http.get("/v1/models").json()["data"]
    return {model["id"]: model["system_fingerprint"] for model in models if model["parent"]}


class PullingWorker(FakeWorker):
    """`received` has the SHA-256 of what came for each digest. A job waits for its adapter."""

    def __init__(self, **info):
        super().__init__(max_adapters=8, **info)
        self.received = {}
        self.refusal = None
        self._wanted, self._parked = [], []

    def send(self, commands):
        for command in commands:
            if isinstance(command, AdapterContent):
                self.received[command.adapter] = hashlib.sha256(command.snapshot).hexdigest()
                self.totals = {"adapters": tuple(self.received)}
                parked, self._parked = self._parked, []
                self.send(parked)
            elif not isinstance(command, Job | LoadAdapter):
                super().send([command])
            elif command.adapter and command.adapter not in self.received:
                self._parked.append(command)
                self._wanted.append(command.adapter)
                self._last_load = None  # So that a report falls due.
            elif isinstance(command, LoadAdapter):
                self._replies.append(Ack(command.id, error=self.refusal))
            else:
                super().send([command])

    async def receive(self):
        report = await super().receive()
        wanted, self._wanted = tuple(dict.fromkeys(self._wanted)), []
        return replace(report, wanted=wanted)
