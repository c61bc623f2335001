"""Calls a router's HTTP frontend as its users do."""

import json
import socket
import ssl

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# Loading the system's certificates for each client would take most of a test's time.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class RouterClient(httpx.Client):
    def __init__(self, served):
        super().__init__(base_url=served.url, timeout=30, trust_env=False, verify=_NO_CERTIFICATES)
        self.openai = openai.OpenAI(
            base_url=f"{served.url}/v1", api_key="unused", max_retries=0, http_client=self
        )

    def complete(self, prompt="Hello", **options):
        return self.post(COMPLETIONS, json={"prompt": prompt, **options})

    def chat(self, messages=HELLO, **options):
        return self.post(CHAT, json={"messages": messages, **options})

    def open_request(self, path=COMPLETIONS, **body):
        """Sends a request and reads nothing. Closing the returned socket disconnects."""
        data = json.dumps(body).encode()
        connection = socket.create_connection((self.base_url.host, self.base_url.port), timeout=30)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        named = [sample for sample in samples if sample.name == f"instep_{name}"]
        # `model` may be left out where there is only one.
        [value] = (s.value for s in named if s.labels == {"model": s.labels["model"]} | labels)
        return value


def events(response):
    """The JSON events of a finished stream."""
    *chunks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
