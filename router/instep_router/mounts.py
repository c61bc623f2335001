"""What is served on top of the router's own calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from fastapi import APIRouter

from instep_router.grpc.server import Services
from instep_router.request import Request
from instep_router.router import Router


@dataclass(frozen=True, slots=True, kw_only=True)
class Mounts:
    routes: Sequence[APIRouter] = ()
    services: Services = field(default_factory=dict)
    with_suffix: Callable[[Request, str], Awaitable[Request]] | None = None
    """Turns a completion and the text that follows it into a request to fill the gap."""


async def mount(router: Router, cleanup: AsyncExitStack) -> Mounts:
    """`cleanup` is closed after both fronts have stopped."""
    return Mounts()
