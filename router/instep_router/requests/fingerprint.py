"""`system_fingerprint`: a worker's engine id, and all that the router adds to an answer."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import fields

from instep_core.checkpoint.pooling import PoolingModel
from instep_core.errors import ConflictError, quote
from instep_core.messages import WorkerInfo
from instep_core.sampling import Sampling
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.prompts.chat.chat import ChatTemplate

PROMPT_VERSION = 2
"""Raise it when a request that was served before now makes another prompt or grammar."""


class Fingerprints:
    """Gives each worker the fingerprint of the answers that it makes through this router."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        defaults: Sampling,
        infill_window: int | None,
        pooling: PoolingModel | None = None,
    ) -> None:
        self._router_layer = json.dumps(
            [
                PROMPT_VERSION,
                tokenizer.digest,
                template.digest,
                _set_fields(defaults),
                infill_window,
                *(pooling.text_settings if pooling else ()),
            ],
            sort_keys=True,
            default=sorted,
        )

    def of(self, worker: WorkerInfo, adapter: str = "") -> str:
        """`adapter` is the digest of the request's adapter, if it has one."""
        both = f"{worker.engine_id}\n{self._router_layer}{adapter}"
        return f"fp_{hashlib.sha256(both.encode()).hexdigest()[:16]}"

    def workers_with(
        self,
        fingerprint: str,
        workers: Sequence[WorkerInfo],
        param: str,
        advice: str,
        adapter: str = "",
    ) -> list[WorkerInfo]:
        """Raises ConflictError if there are none."""
        if matching := [worker for worker in workers if self.of(worker, adapter) == fingerprint]:
            return matching
        ready = ", ".join(sorted({self.of(worker, adapter) for worker in workers}))
        raise ConflictError(
            f"{param} is {quote(fingerprint)}, and the workers here have {ready}, so the answer "
            f"would not have the same bits. {advice}",
            param,
        )


def _set_fields(defaults: Sampling) -> dict[str, object]:
    """Only what differs from the neutral value, so that a new option changes no fingerprint."""
    values = ((field, getattr(defaults, field.name)) for field in fields(defaults))
    return {
        field.name: float(value) if isinstance(field.default, float) else value
        for field, value in values
        if value != field.default
    }
