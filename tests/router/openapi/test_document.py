"""The document is valid, has every route, and agrees with the parsers and with the keys."""

from typing import Any

import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from instep_router.access.config import read_access
from instep_router.frontends.http.app import create_app
from instep_router.frontends.http.openapi.wire_types import WIRE_TYPES, wire_types
from instep_router.frontends.http.shared.objects import JsonObject
from tests.support.fake_worker import FakeWorker, serve

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"


def test_it_is_valid_openapi(api):
    OpenAPIV31SpecValidator(api.document).validate()


def test_it_has_just_the_servers_routes(api):
    app = create_app(api.served.server.catalog, None, None, None, None)
    served = {(m.lower(), route.path_format) for route in app.routes for m in route.methods}
    assert {(m, path) for path, item in api.document["paths"].items() for m in item} == served


def subclasses(model):
    return {model}.union(*map(subclasses, model.__subclasses__()))


def test_each_field_that_reads_other_shapes_than_its_type_says_which(api):
    for model in subclasses(JsonObject):
        if any(each.__name__ == model.__name__ for each in model.__subclasses__()):
            continue  # `add_sampling_fields` has replaced it.
        validators = model.__pydantic_decorators__.field_validators.values()
        reread = {name for v in validators if v.info.mode != "after" for name in v.info.fields}
        for name, field in model.model_fields.items():
            converts = any(hasattr(each, "func") for each in field.metadata)
            if name in reread or converts or field.annotation is Any:
                assert name in wire_types(model), f"{model.__name__}.{name}"
    for model, fields in WIRE_TYPES.items():
        assert fields.keys() <= {name for each in subclasses(model) for name in each.model_fields}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, {"messages": HI, "stop": "x", "seed": 4.0, "top_k": None, "other": None}, 200),
        (CHAT, {"messages": HI, "user": [1], "best_of": 1, "logit_bias": [[5, False]]}, 200),
        (CHAT, {"messages": [{"role": "user", "content": ["Hi"], "id": 1}], "samplers": "kt"}, 200),
        (CHAT, {}, 400),
        (CHAT, {"messages": "Hi"}, 400),
        (CHAT, {"messages": [{"content": "Hi"}]}, 400),
        (CHAT, {"messages": HI, "temprature": 1}, 400),
        (CHAT, {"messages": HI, "temperature": 3}, 400),
        (CHAT, {"messages": HI, "best_of": 2}, 400),
        (CHAT, {"messages": HI, "tool_choice": "some"}, 400),
        (CHAT, {"messages": HI, "stream_options": {"include_usage": "yes"}}, 400),
        ("/v1/completions", {"prompt": ["Hi", [5, 6]]}, 200),
        ("/v1/completions", {"prompt": 5}, 400),
        ("/v1/messages", {"messages": HI}, 400),
        ("/v1/responses", {"input": HI, "tools": [{"type": "web_search"}]}, 200),
        ("/v1/responses", {"input": [{"type": "function_call", "name": "f"}]}, 400),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "function"}]}, 400),
        ("/v1/responses", {"input": "Hi", "max_tokens": 5}, 400),
    ],
)
def test_a_schema_takes_what_its_route_takes(api, path, body, status):
    api("POST", path, body, status)
    assert api.takes("POST", path, body) == (status == 200)


def test_it_says_which_key_each_operation_needs(api, describe):
    def operations(document):
        return [
            (m, path, each) for path, item in document["paths"].items() for m, each in item.items()
        ]

    assert not any(each["security"] for *_, each in operations(api.document))
    with (
        serve(FakeWorker(), access=read_access(api_key="ann", admin_key="root")) as served,
        describe(served, authorization="Bearer ann") as keyed,
    ):
        for method, path, operation in operations(keyed.document):
            without = keyed.http.request(method, path, headers={"authorization": ""})
            assert (without.status_code == 401) == bool(operation["security"]), path
            refused = keyed.http.request(method, path).status_code == 403
            assert refused == ({"adminKey": []} in operation["security"]), path
        keyed("POST", "/v1/messages", {}, 401, authorization="")
        keyed("GET", "/v1/cluster", None, 401, authorization="")
