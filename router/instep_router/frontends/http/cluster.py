"""The routes that show a cluster, and those that change it."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from instep_router.catalog import Catalog
from instep_router.frontends.administration import Administration
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import Json, JsonObject
from instep_router.frontends.http.shared.optional_body import with_optional_body
from instep_router.frontends.http.shared.sending import json_response
from instep_router.types.events import WorkerStatus

_MAX_BODY_BYTES = 4096
FOR_THE_SUPERVISOR = ("fixed_bytes", "cache_bytes")


class DrainBody(JsonObject):
    worker: str


class ScaleBody(JsonObject):
    workers: int
    model: str = ""


class WeightsBody(JsonObject):
    source: str
    model: str = ""
    adapter: str = ""


class ResetBody(JsonObject):
    model: str = ""


def cluster_routes(catalog: Catalog) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/cluster")
    async def cluster(request: Request) -> Response:
        models = await catalog.statuses(request.query_params.get("model", ""))
        return json_response(
            {
                "model": models[0].name,
                "serving": any(model.serving for model in models),
                "models": [{"id": model.name, "serving": model.serving} for model in models],
                "workers": [
                    _worker(status) | {"model": model.name}
                    for model in models
                    for status in model.workers
                ],
            }
        )

    @routes.post("/v1/cluster/drain")
    async def drain(request: Request) -> Response:
        administration = Administration(catalog)
        body = await read_body(request, DrainBody, _MAX_BODY_BYTES)
        await administration.drain(body.worker)
        return json_response({"worker": body.worker})

    @routes.post("/v1/cluster/scale")
    async def scale(request: Request) -> Response:
        administration = Administration(catalog)
        body = await read_body(request, ScaleBody, _MAX_BODY_BYTES)
        await administration.scale(body.workers, body.model)
        return json_response({"workers": body.workers})

    @routes.post("/v1/cluster/weights")
    async def load_weights(request: Request) -> Response:
        administration = Administration(catalog)
        body = await read_body(request, WeightsBody, _MAX_BODY_BYTES)
        served = await administration.load_weights(
            body.source, model=body.model, adapter=body.adapter
        )
        return json_response({"model": served.name, "system_fingerprint": served.fingerprint})

    @routes.post("/v1/cache/reset")
    async def reset_cache(request: Request) -> Response:
        administration = Administration(catalog)
        body = await read_body(with_optional_body(request), ResetBody, _MAX_BODY_BYTES)
        model = body.model or request.query_params.get("model", "")
        return json_response({"workers": await administration.reset_cache(model)})

    return routes


def _worker(status: WorkerStatus) -> Json:
    info = asdict(status.info) if status.info else {"pid": None}
    info = {name: value for name, value in info.items() if name not in FOR_THE_SUPERVISOR}
    load = asdict(status.load)
    load["missed_tokens_total"] = dict(load["missed_tokens_total"])
    load["sources"] = {
        each.pop("source"): each | {"failures_total": dict(each["failures_total"])}
        for each in load["sources"]
    }
    return {"id": status.id, "state": status.state, **info, **load}
