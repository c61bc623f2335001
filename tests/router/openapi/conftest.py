import contextlib
import json
import re

import httpx
import pytest
from jsonschema import Draft202012Validator

from tests.support.scripted import serve_scripted


def _closed(schema):
    """The document lets replies gain keys. Here, a key that it does not list is a fault."""
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


class Described:
    """A client that holds each request and reply to the server's own document."""

    def __init__(self, http):
        self.http = http
        self.document = http.get("/openapi.json").json()
        schemas = self.document["components"]["schemas"]
        self._strict = {"schemas": {name: _closed(each) for name, each in schemas.items()}}

    def operation(self, method, path):
        for pattern, item in self.document["paths"].items():
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", pattern), path) and method.lower() in item:
                return item[method.lower()]
        raise AssertionError(f"{method} {path} is not described.")

    def takes(self, method, path, body):
        described = self.operation(method, path)["requestBody"]["content"]["application/json"]
        schema = described["schema"] | {"components": self.document["components"]}
        return Draft202012Validator(schema).is_valid(body)

    def __call__(self, method, path, body=None, status=200, **headers):
        """Returns the reply's JSON, or the data of its events."""
        operation = self.operation(method, path)
        reply = self.http.request(method, path, json=body, headers=headers)
        assert reply.status_code == status, reply.text
        if status == 200 and body is not None:
            assert self.takes(method, path, body), body
        elif status == 200:
            assert not operation.get("requestBody", {}).get("required")
        responses = operation["responses"]
        described = responses.get(str(status)) or responses[f"{status // 100}XX"]
        assert all(name in reply.headers for name in described["headers"])
        media = reply.headers["content-type"].partition(";")[0]
        schema = described["content"][media]["schema"] | {"components": self._strict}
        if media == "text/event-stream":
            data = re.findall(r"(?m)^data: (.*)$", reply.text)
            values = [each if each == "[DONE]" else json.loads(each) for each in data]
        else:
            values = [reply.json() if media == "application/json" else reply.text]
        for value in values:
            Draft202012Validator(schema).validate(value)
        return values if media == "text/event-stream" else values[0]


@pytest.fixture(scope="package")
def describe():
    @contextlib.contextmanager
    def describe(served, **headers):
        with httpx.Client(
            base_url=served.url, headers=headers, trust_env=False, timeout=60
        ) as http:
            yield Described(http)

    return describe


@pytest.fixture(scope="package")
def api(describe):
    with serve_scripted(served_model_name="small") as (served, script), describe(served) as api:
        api.served, api.script = served, script
        yield api
