"""The routes under /v1/responses."""

from collections.abc import Mapping
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from instep_core.errors import ContextLengthError, InvalidRequestError, NotFoundError, quote
from instep_router.catalog import Catalog
from instep_router.frontends.body_memory import BodyClaim
from instep_router.frontends.http.responses.answer import Answer
from instep_router.frontends.http.responses.conversation import Conversation
from instep_router.frontends.http.responses.history import History, serialized
from instep_router.frontends.http.responses.items import Item
from instep_router.frontends.http.responses.schemas import ResponseBody
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.renaming import renamed_fields
from instep_router.frontends.http.shared.sending import CancellableResponse, json_response
from instep_router.requests.generation import Generation
from instep_router.responses.store import ResponseStore
from instep_router.router import Router

_DEFAULT_PAGE_ITEMS = 20
_MAX_PAGE_ITEMS = 100


def response_routes(catalog: Catalog, store: ResponseStore) -> APIRouter:
    routes = APIRouter()
    max_bytes = catalog.config.max_body_bytes

    async def gather(body: ResponseBody, claim: BodyClaim) -> tuple[Conversation, list[Item]]:
        """The whole conversation, and the input with its references resolved."""
        history = History(store, claim, max_bytes)
        stored = await history.before(body.previous_response_id)
        given = await history.resolved(body.input)
        return Conversation(body, stored, given), given

    async def respond(body: ResponseBody, send: Send) -> None:
        router = await catalog.find(body.model)
        with BodyClaim() as claim:
            conversation, given = await gather(body, claim)
            with await _generate(router, body, conversation) as generation:
                toolbox = conversation.toolbox
                answer = Answer(generation, body, given, toolbox, router.tokenizer, store)
                await (answer.send_stream if body.stream else answer.send_whole)(send)

    @routes.post("/v1/responses")
    async def create(request: Request) -> Response:
        body = await read_body(request, ResponseBody, max_bytes)
        return CancellableResponse(partial(respond, body))

    @routes.post("/v1/responses/input_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, ResponseBody, max_bytes)
        router = await catalog.find(body.model)
        with BodyClaim() as claim:
            conversation, _ = await gather(body, claim)
            with renamed_fields(conversation.field_name):
                tokens = await router.tokenize(body.chat(conversation.chat()), model=body.model)
        return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})

    # One route, so that a 405 lists both methods.
    @routes.api_route("/v1/responses/{response_id}", methods=["GET", "DELETE"])
    async def read_or_delete(response_id: str, request: Request) -> Response:
        if request.method == "DELETE":
            await store.delete(response_id, "response_id")
            return json_response({"id": response_id, "object": "response.deleted", "deleted": True})
        if request.query_params.get("stream", "false") != "false":
            raise InvalidRequestError("stream is not supported for a stored response.", "stream")
        stored = await store.response(response_id, "response_id")
        return Response(stored, media_type="application/json")

    @routes.get("/v1/responses/{response_id}/input_items")
    async def input_items(response_id: str, request: Request) -> Response:
        with BodyClaim() as claim:
            items = await History(store, claim, max_bytes).input_of(response_id)
            page = _page(items, request.query_params)
        return Response(serialized(page), media_type="application/json")

    return routes


async def _generate(router: Router, body: ResponseBody, conversation: Conversation) -> Generation:
    count = 1
    with renamed_fields(conversation.field_name):
        while True:
            try:
                return await router.generate(body.to_request(conversation.chat()))
            except ContextLengthError:
                if body.truncation != "auto" or not conversation.drop_oldest(count):
                    raise
                count *= 2  # Doubling keeps the tries few, as each tokenizes the whole prompt.


def _page(items: list[Json], query: Mapping[str, str]) -> Json:
    order, limit = query.get("order", "desc"), query.get("limit", str(_DEFAULT_PAGE_ITEMS))
    if order not in ("asc", "desc"):
        raise InvalidRequestError(f"order is {quote(order)}; expected asc or desc.", "order")
    if limit not in map(str, range(1, _MAX_PAGE_ITEMS + 1)):
        raise InvalidRequestError(
            f"limit is {quote(limit)}; expected a number from 1 to {_MAX_PAGE_ITEMS}.", "limit"
        )
    items = items if order == "asc" else items[::-1]
    if (after := query.get("after")) is not None:
        # The last of those with this id, so that paging ends even if turns repeat an item.
        places = {item["id"]: place for place, item in enumerate(items)}
        if after not in places:
            raise NotFoundError(f"after is {quote(after)}, which is no item's id.", "after")
        items = items[places[after] + 1 :]
    page = items[: int(limit)]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(items) > len(page),
    }
