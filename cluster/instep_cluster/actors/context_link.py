"""A router's clients of the actors that keep contexts, stored responses and registries."""

import asyncio
import contextlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError
from ray.experimental import internal_kv

from instep_cluster.actors import context_actor
from instep_cluster.process.failures import one_line
from instep_cluster.process.threads import off_loop
from instep_core.errors import UnavailableError
from instep_core.runtime.timers import awake_timeout
from instep_router.adapters.names import registry_name
from instep_router.config import RouterConfig
from instep_router.contexts import table
from instep_router.contexts.store import LARGE_BYTES
from instep_router.registry import table as registry_table
from instep_router.responses import table as response_table

# The routers' Ray namespace would not do: it changes with instep's version and the model's.
NAMESPACE = "instep-contexts"
# The one node that no rollout or scaling removes.
HEAD = "node:__internal_head__"
TIMEOUT_SECONDS = 30.0
RETRY_SECONDS = 0.2
MIN_LINGER_SECONDS = 10.0

Models = Callable[[], Sequence[str]]
"""Gives the models that generate. An embedder in common must not join two servers' stores."""

logger = logging.getLogger(__name__)


class TableLink:
    """A `TableCall` to a table's actor. The first call starts the actor, and Ray restarts it.

    A silent actor is never ended: that would lose what it keeps, and waiting does not.
    """

    def __init__(self, actor_class: type, kind: str, config: RouterConfig) -> None:
        self._actor_class = actor_class
        self._kind = kind
        # The served name, since the path to the files differs between machines and revisions.
        self._name = f"{kind}/{config.model_name!a}"
        # An empty actor stays this long, to report a restart until the lost contexts would expire.
        self._linger = max(config.context_idle_timeout, MIN_LINGER_SECONDS)
        # Even a small call can block in Ray. One thread keeps a release behind its cancelled take.
        self._small_calls = ThreadPoolExecutor(1, "instep-contexts")
        self._large_turn = asyncio.Lock()
        self._finding: asyncio.Task[Any] | None = None

    async def __call__(self, method: str, *arguments: object) -> Any:
        try:
            async with awake_timeout(TIMEOUT_SECONDS):
                return await self._call((self._linger, method, *arguments))
        except TimeoutError:
            problem = f"did not answer for {TIMEOUT_SECONDS:g} s"
        except RayError as error:
            problem = f"failed: {one_line(error).rstrip('.')}"
        raise UnavailableError(
            f"The context store, a process on Ray's head, {problem}. Try again shortly, and read "
            "the context first."
        )

    async def _call(self, arguments: tuple[object, ...]) -> Any:
        while True:
            if self._finding is None:
                self._finding = asyncio.create_task(off_loop(self._find))
            finding = self._finding
            try:
                return await self._send(await asyncio.shield(finding), arguments)
            except ActorUnavailableError:
                pass  # Ray is restarting it.
            except (RayError, ValueError) as error:
                if self._finding is finding:
                    self._finding = None
                # Otherwise it has ended itself, perhaps just as it was looked up.
                if not isinstance(error, ActorDiedError | ValueError):
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def _send(self, actor: Any, arguments: tuple[object, ...]) -> Any:
        """Large contexts pass through Ray's object store, which is small, so they take turns."""
        if context_actor.data_size(arguments) <= LARGE_BYTES:
            sending = self._small_calls.submit(actor.call.remote, LARGE_BYTES, *arguments)
            if answer := await (await asyncio.wrap_future(sending)):
                return answer[0]
        async with self._large_turn:
            # Sending blocks while the object store is full.
            [result] = await (await off_loop(lambda: actor.call.remote(math.inf, *arguments)))
        return result

    def _find(self) -> Any:
        return self._get_or_start(self._name)

    def _get_or_start(self, name: str) -> Any:
        # An upgrade leaves the head running, with an older instep that may lack these modules.
        for module in (context_actor, table, response_table, registry_table):
            cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
        actor: Any = ray.remote(self._actor_class).options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=0,
            resources={HEAD: 0.001},
        )
        return actor.remote(self._linger)


class RegistryLink(TableLink):
    """A read starts no actor, so a cluster that never loads an adapter has no process for them."""

    def __init__(self, config: RouterConfig) -> None:
        kind = f"registry/{registry_table.CALLS_VERSION}"
        super().__init__(context_actor.RegistryActor, kind, config)
        self._name = f"{kind}/{registry_name(config)}"

    async def _call(self, arguments: tuple[object, ...]) -> Any:
        _, method, *_ = arguments
        if method == "read" and self._finding is None:
            try:
                await off_loop(lambda: ray.get_actor(self._name, NAMESPACE))
            except ValueError:
                return "", b"", ()
        return await super()._call(arguments)


class ServerLink(TableLink):
    """To a table that holds records of all of a server's models.

    Its actor has the name of one, and Ray's head notes it for the others. So any of them finds
    it, whichever are later added, dropped or put first.
    """

    def __init__(self, actor_class: type, kind: str, config: RouterConfig, models: Models) -> None:
        super().__init__(actor_class, kind, config)
        self._models = models

    def _find(self) -> Any:
        # Sorted, so that routers which list them in another order choose alike.
        names = sorted(f"{self._kind}/{model!a}" for model in self._models()) or [self._name]
        found = {name: _table_of(name) for name in names}
        home, *hidden = sorted({each for each in found.values() if each}) or names[:1]
        if hidden:
            logger.warning(
                "These models were served apart. The store %s is used, and not %s.", home, hidden
            )
        actor = self._get_or_start(home)
        note = json.dumps([home, _id(actor)])
        for name in names:
            if name != home and not found[name]:
                internal_kv._internal_kv_put(name, note, namespace=NAMESPACE)
        return actor


def _table_of(name: str) -> str | None:
    """The name of the live actor that has this one's records."""
    with contextlib.suppress(ValueError):
        ray.get_actor(name, NAMESPACE)
        return name
    if note := internal_kv._internal_kv_get(name, namespace=NAMESPACE):
        home, actor_id = json.loads(note)
        with contextlib.suppress(ValueError):
            # A later actor of that name may be another server's.
            return home if _id(ray.get_actor(home, NAMESPACE)) == actor_id else None
    return None


def _id(actor: Any) -> str:
    return str(actor._actor_id.hex())


def table_links(
    config: RouterConfig, models: Models
) -> tuple[TableLink, TableLink, type[RegistryLink]]:
    """To contexts, responses and each model's registry. Apart, none waits for another's calls."""
    contexts, responses = (
        f"contexts/{table.CALLS_VERSION}",
        f"responses/{response_table.CALLS_VERSION}",
    )
    return (
        ServerLink(context_actor.ContextActor, contexts, config, models),
        ServerLink(context_actor.ResponseActor, responses, config, models),
        RegistryLink,
    )
