"""What `helm test` runs in a pod: asks each model the same twice, and compares the answers."""

import json
import os
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any

from instep_core.keys import key_lines

TEXT = "Once upon a time"


def trusting(certificate: str) -> ssl.SSLContext:
    """Accepts the routers' own certificate, which need not name the Service."""
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def ask(route: str, body: dict[str, Any] | None = None) -> Any:
    url = os.environ["URL"] + route
    headers = {"Content-Type": "application/json"}
    if folder := os.environ.get("API_KEYS"):
        headers["Authorization"] = f"Bearer {key_lines('API_KEYS', folder)[0].keys[0]}"
    certificate = os.environ.get("CERTIFICATE")
    context = trusting(certificate) if certificate else None
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    try:
        with urllib.request.urlopen(request, timeout=120, context=context) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"{url} did not answer: {error}")


def answer(model: str, task: str) -> tuple[Any, str]:
    """The model's answer to one fixed request, and its fingerprint."""
    if task == "embed":
        reply = ask("/v1/embeddings", {"model": model, "input": TEXT})
        result = reply["data"][0]["embedding"]
    elif task == "rerank":
        reply = ask("/v1/rerank", {"model": model, "query": TEXT, "documents": ["There was"]})
        result = [reply["results"][0]["relevance_score"]]
    else:
        reply = ask("/v1/completions", {"model": model, "prompt": TEXT, "max_tokens": 8, "seed": 1})
        if not reply["usage"]["completion_tokens"]:
            sys.exit(f"{model} gave no tokens.")
        result = reply["choices"][0]["text"]
    return result, reply["system_fingerprint"]


def main() -> None:
    models = [each for each in ask("/v1/models")["data"] if not each["parent"]]
    for model, task in ((each["id"], each["task"]) for each in models):
        (first, fingerprint), (second, then) = answer(model, task), answer(model, task)
        if fingerprint == then and first != second:
            sys.exit(f"{model} gave two answers to one request and seed: {[first, second]}")
        print(f"{model} answered {first!r:.80}")


if __name__ == "__main__":
    main()
