"""How `instep chat` and `instep status` reach a server, and explain it when they cannot."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from instep_core.errors import InstepError

if TYPE_CHECKING:
    import httpx

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        envvar="INSTEP_URL",
        metavar="URL",
        help="The server. By default, port 8000 (or INSTEP_HTTP_PORT) on this machine.",
    ),
]

TIMEOUT_SECONDS = 10.0
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


class RefusedError(InstepError):
    """The server answered with an error. It may well accept the next request."""


@contextlib.contextmanager
def connect(url: str | None) -> Iterator["httpx.Client"]:
    import httpx

    url = url or f"127.0.0.1:{os.environ.get('INSTEP_HTTP_PORT') or 8000}"
    # People paste the ready line's address, which ends in /v1, or leave the scheme out.
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        # A proxy from the environment could not reach this machine's loopback.
        remote = httpx.URL(base).host not in LOOPBACK_HOSTS
        with httpx.Client(base_url=base, timeout=TIMEOUT_SECONDS, trust_env=remote) as client:
            yield client
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InstepError(f"{url!r} is not a URL such as http://127.0.0.1:8000.") from error
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise InstepError(
            f"No server answers at {base}. Start one with `instep serve MODEL`, or pass --url."
        ) from error
    except httpx.HTTPError as error:
        raise InstepError(f"The connection to {base} failed: {error}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise InstepError(f"The reply from {base} is not an instep server's.") from error


def check(response: "httpx.Response") -> "httpx.Response":
    if not response.is_success:
        response.read()
        raise RefusedError(response.json()["error"]["message"])
    return response
