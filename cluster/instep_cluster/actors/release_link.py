"""Keeps a router's card in Ray's head, and reads those of its release's other routers."""

import asyncio
import contextlib
import hashlib
import ipaddress
import ssl
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from instep_cluster.actors.model_control import ModelControl
from instep_cluster.config import ClusterConfig
from instep_cluster.process.threads import off_loop
from instep_router.release.card import RouterCard

if TYPE_CHECKING:
    from instep_router.catalog import Catalog
    from instep_router.server import Addresses

EXCHANGE_SECONDS = 0.5
_NAMESPACE = b"instep-releases"


def first_card(models: Sequence[ClusterConfig], addresses: "Addresses") -> RouterCard:
    """For the router actor that calls it, whose name is the card's id."""
    config, host = models[0], models[0].router.host
    with contextlib.suppress(ValueError):  # A name.
        if ipaddress.ip_address(host).is_unspecified:
            host = str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    # Only the first of its chain: an authority's would vouch for other servers too.
    own, footer, _ = addresses.certificates.partition(ssl.PEM_FOOTER)
    namespaces = sorted(model.namespace for model in models)
    return RouterCard(
        id=str(ray.get_runtime_context().get_actor_name()),
        revision=hashlib.sha256(repr(namespaces).encode()).hexdigest()[:16],
        host=host,
        http_port=addresses.http_port,
        grpc_port=addresses.grpc_port,
        certificate=own + footer,
        canary_share=config.canary_share if config.track == "canary" else 0.0,
    )


async def exchange_cards(
    name: str, first: RouterCard, catalog: "Catalog", controls: Collection[ModelControl]
) -> NoReturn:
    """While the head is away, the other routers are taken to be as they were."""

    def own() -> RouterCard:
        workers = (
            f"{control.namespace}/{worker.id}"
            for control in controls
            for worker in control.router.pool.admitting()
            if control.router.serving
        )
        in_service = catalog.release.in_service(catalog.serving)
        return replace(first, workers=tuple(sorted(workers)), in_service=in_service)

    while True:
        with contextlib.suppress(RayError):
            others = await off_loop(partial(_exchange, name, own()))
            catalog.release.update(own(), others)
        await asyncio.sleep(EXCHANGE_SECONDS)


def _exchange(name: str, own: RouterCard) -> list[RouterCard]:
    prefix = f"{name.encode().hex()}/".encode()
    own_key, own_text = prefix + own.id.encode(), own.to_json().encode()
    keys = internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE)
    stored = {key: internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys}
    if stored.pop(own_key, None) != own_text:
        internal_kv._internal_kv_put(own_key, own_text, namespace=_NAMESPACE)
    # Listed after the keys, so that a router which has just started is not taken for dead.
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    alive = {actor["name"] for actor in actors}
    others = []
    for key, text in sorted(stored.items()):
        if key.removeprefix(prefix).decode() not in alive:
            internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
        elif text:
            others.append(RouterCard.from_json(text))
    return others
