"""Asks a release one question, again and again."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import eventually

STREAMS = 2
TOKENS = 600
CHAT = {
    "messages": [{"role": "user", "content": "Hello"}],
    "seed": 7,
    "temperature": 1,
    "ignore_eos": True,
}


class Client:
    def __init__(self, url, model, key=None, verify=True):
        self._chat = CHAT | {"model": model}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=url,
            headers=headers,
            verify=verify,
            timeout=240,
            trust_env=False,
            # Each request asks the Service anew.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def chat(self, tokens=16):
        reply = self.http.post("/v1/chat/completions", json=self._chat | {"max_tokens": tokens})
        assert reply.status_code == 200, reply.text
        assert reply.json()["usage"]["completion_tokens"] == tokens
        return reply.json()["choices"][0]["message"]["content"]

    def workers(self):
        return self.http.get("/v1/cluster").raise_for_status().json()["workers"]

    def crashes(self):
        """Streams that moved because their worker died."""
        text = self.http.get("/metrics").raise_for_status().text
        [crashes] = (
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == "instep_failovers_total" and sample.labels["reason"] == "crash"
        )
        return crashes

    @contextlib.contextmanager
    def streaming(self, tokens=TOKENS):
        """Enters at the stream's first text, and gives the future of its whole text."""
        begun = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            text = pool.submit(self.stream, begun, tokens)
            eventually(lambda: begun.is_set() or text.done())
            yield text

    @contextlib.contextmanager
    def traffic(self):
        """Streams with no pause, and gives the growing list of texts. Any error is raised."""
        texts, enough = [], threading.Event()

        def keep_streaming(begun):
            while not enough.is_set():
                texts.append(self.stream(begun))

        with ThreadPoolExecutor(STREAMS) as pool:
            begun = threading.Event()
            loops = [pool.submit(keep_streaming, begun) for _ in range(STREAMS)]
            try:
                eventually(begun.is_set)
                yield texts
            finally:
                enough.set()
                for loop in loops:
                    loop.result()

    def stream(self, begun=None, tokens=TOKENS):
        body = self._chat | {"max_tokens": tokens, "stream": True}
        text = ""
        with self.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line[6:])
                    assert "error" not in event, line
                    text += event["choices"][0]["delta"].get("content") or ""
                    if text and begun:
                        begun.set()
        return text
