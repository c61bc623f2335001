"""What `helm test` runs in a pod: asks the Service for a few tokens, twice, and compares them."""

import json
import os
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any

from instep_core.keys import read_keys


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
        headers["Authorization"] = f"Bearer {read_keys('api-key', None, folder)[0]}"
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


def main() -> None:
    model = ask("/v1/models")["data"][0]["id"]
    request = {"model": model, "prompt": "Once upon a time", "max_tokens": 8, "seed": 1}
    first, second = ask("/v1/completions", request), ask("/v1/completions", request)
    texts = [reply["choices"][0]["text"] for reply in (first, second)]
    if not first["usage"]["completion_tokens"]:
        sys.exit(f"{model} gave no tokens.")
    if first["system_fingerprint"] == second["system_fingerprint"] and texts[0] != texts[1]:
        sys.exit(f"{model} gave two answers to one request and seed: {texts}")
    print(f"{model} answered {texts[0]!r}")


if __name__ == "__main__":
    main()
