"""A model in this process."""

import contextlib
import os
from typing import Unpack

from instep._api.blocking import BlockingCalls
from instep._api.loop import Loop
from instep._local.config import read_settings
from instep._local.settings import Settings


class LLM(BlockingCalls):
    """Runs a model in this process, with no Ray and no server. Safe from several threads.

    `model` is what `instep serve` takes: a Hugging Face name, a folder or a GGUF file. Calls
    from different threads are computed together, and give the bits that they give alone.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Unpack[Settings]) -> None:
        # Settings are checked first, since importing torch takes seconds.
        configs = read_settings(model, settings)
        from instep._local.transport import LocalTransport, start_router

        with contextlib.ExitStack() as on_failure:
            loop = on_failure.enter_context(contextlib.closing(Loop()))
            transport = LocalTransport()
            loop.enter(transport.connected(start_router(loop, *configs)))
            on_failure.pop_all()
        super().__init__(loop, transport)
