"""The id of the wire protocol between routers, workers and their supervisor.

Messages are pickled by position, so a process that knew other fields would misread them with no
error. The id is therefore worked out from the message types, and changes whenever they do.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterator

from instep_core import config, errors, gpu_messages, kv_messages, messages, sampling, tenants
from instep_core.errors import ConfigError

# Raise this when a message changes its meaning but not its fields, or an actor's calls change.
_REVISION = 3


def _describe(kind: type) -> Iterator[str]:
    """What two processes must agree on to pass values of this class."""
    yield kind.__name__
    if dataclasses.is_dataclass(kind):
        yield from (f"{field.name}: {field.type}" for field in dataclasses.fields(kind))
    yield from getattr(kind, "_fields", ())


def protocol_id() -> str:
    lines = [str(_REVISION)]
    for module in (config, errors, gpu_messages, kv_messages, messages, sampling, tenants):
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__:
                lines += _describe(kind)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


PROTOCOL_ID = protocol_id()


def check_protocol(theirs: str) -> None:
    """Called with a plain string, before any message is read."""
    if theirs != PROTOCOL_ID:
        raise ConfigError(
            f"This machine's instep speaks protocol {PROTOCOL_ID}, and the process that called it "
            f"speaks {theirs}. Install the same version of instep on every machine."
        )
