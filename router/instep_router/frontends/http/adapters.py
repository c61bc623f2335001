"""vLLM's routes that load and unload LoRA adapters."""

from fastapi import APIRouter, Request, Response

from instep_router.catalog import Catalog
from instep_router.frontends.administration import Administration
from instep_router.frontends.http.completions.routes import model_object
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import JsonObject
from instep_router.frontends.http.shared.sending import json_response

_MAX_BODY_BYTES = 32_768


class LoadAdapterBody(JsonObject):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    model: str = ""


class UnloadAdapterBody(JsonObject):
    harmless = frozenset({"lora_int_id"})

    lora_name: str


def adapter_routes(catalog: Catalog) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        administration = Administration(catalog)
        body = await read_body(request, LoadAdapterBody, _MAX_BODY_BYTES)
        loaded = await administration.load_adapter(
            body.lora_name, body.lora_path, in_place=body.load_inplace, model=body.model
        )
        return json_response(model_object(loaded))

    @routes.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        administration = Administration(catalog)
        body = await read_body(request, UnloadAdapterBody, _MAX_BODY_BYTES)
        await administration.unload_adapter(body.lora_name)
        return json_response({"id": body.lora_name, "object": "model", "deleted": True})

    return routes
