"""Calls /v1/contexts as its users do."""

from tests.support.router_client import RouterClient

CONTEXTS = "/v1/contexts"
SAMPLED = {"temperature": 0.9, "max_tokens": 12, "logprobs": 2, "return_token_ids": True}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


class ContextClient(RouterClient):
    def create(self, **body):
        return ok(self.post(CONTEXTS, json=body))["id"]

    def call(self, name, action, **body):
        return self.post(f"{CONTEXTS}/{name}/{action}", json=body)

    def do(self, name, action, **body):
        return ok(self.call(name, action, **body))

    def read(self, name):
        return ok(self.get(f"{CONTEXTS}/{name}"))

    def tokens(self, name):
        return self.read(name)["tokens"]

    def chat_tokens(self, messages, **body):
        return ok(self.post("/tokenize", json={"messages": messages, **body}))["tokens"]
