"""Requests to a real server, reduced to what exactness tests compare."""

import contextlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Answer:
    """JSON carries every digit of a float, so equal answers have equal bits."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: str
    completion_tokens: int
    fingerprint: str
    cached_tokens: int = field(compare=False)
    rejected_drafts: int = field(compare=False)


def random_prompt(seed, length):
    """Token ids that share no prefix with another seed's."""
    generator = random.Random(seed)
    return [1000 + seed, *(generator.randrange(1000, 40000) for _ in range(length - 1))]


def request_body(prompt, max_tokens, **options):
    defaults = {"seed": 7, "temperature": 1.0, "logprobs": 0, "ignore_eos": True}
    return {"prompt": prompt, "max_tokens": max_tokens, **defaults, **options} | {
        "return_token_ids": True
    }


def complete(server, prompt, max_tokens, **options):
    response = server.http.post("/v1/completions", json=request_body(prompt, max_tokens, **options))
    assert response.status_code == 200, response.text
    return join([response.json()])


def stream(server, prompt, max_tokens, **options):
    """Yields the chunks. Closing the generator disconnects."""
    body = request_body(prompt, max_tokens, **options)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        pending = b""
        for received in response.iter_bytes():
            *events, pending = (pending + received).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    chunk = json.loads(event.removeprefix(b"data: "))
                    assert "error" not in chunk, chunk
                    yield chunk


def join(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    scores = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
    usage = chunks[-1]["usage"]
    return Answer(
        text="".join(choice["text"] for choice in choices),
        tokens=tuple(token for choice in choices for token in choice.get("token_ids") or ()),
        logprobs=tuple(value for score in scores for value in score["token_logprobs"]),
        finish_reason=choices[-1]["finish_reason"],
        completion_tokens=usage["completion_tokens"],
        fingerprint=chunks[0]["system_fingerprint"],
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
        rejected_drafts=usage["completion_tokens_details"]["rejected_prediction_tokens"],
    )


@contextlib.contextmanager
def abandoned(server, prompt, max_tokens, **options):
    """Sends a request, reads nothing, and hangs up at the end of the block. Yields the socket."""
    address = urlsplit(server.url)
    body = json.dumps(request_body(prompt, max_tokens, **options)).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(head.encode() + body)
        yield connection


def at_once(function, items, width=None):
    with ThreadPoolExecutor(width or len(items)) as pool:
        return list(pool.map(function, items))


def is_idle(server):
    metrics = server.metrics()
    gauges = ("instep_requests_running", "instep_requests_waiting", "instep_kv_pages_in_use")
    return all(metrics[gauge] == 0 for gauge in gauges)
