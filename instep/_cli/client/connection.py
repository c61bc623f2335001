"""How the client commands reach a server, and explain it when they cannot."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from instep_core.errors import InstepError

if TYPE_CHECKING:
    import ssl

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
ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api-key", envvar="INSTEP_API_KEY", metavar="KEY", help="One of the server's API keys."
    ),
]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key",
        envvar="INSTEP_ADMIN_KEY",
        metavar="KEY",
        help="The server's administration key.",
    ),
]
OneModel = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="Only this one of the server's models."),
]
TlsCa = Annotated[
    Path | None,
    typer.Option(
        "--tls-ca",
        envvar="INSTEP_TLS_CA",
        metavar="FILE",
        help="PEM certificates to trust, in place of the system's.",
    ),
]

TIMEOUT_SECONDS = 10.0
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


class RefusedError(InstepError):
    """The server answered with an error. It may well accept the next request."""


@contextlib.contextmanager
def connect(
    url: str | None, key: str | None = None, tls_ca: Path | None = None
) -> Iterator["httpx.Client"]:
    import httpx

    from instep_core.keys import authorization

    url = url or f"127.0.0.1:{os.environ.get('INSTEP_HTTP_PORT') or 8000}"
    # People paste the ready line's address, which ends in /v1, or leave the scheme out.
    scheme = "" if "://" in url else "https://" if tls_ca else "http://"
    base = (scheme + url).rstrip("/").removesuffix("/v1")
    headers = {"Authorization": authorization("the key given", key)} if key else {}
    try:
        # A proxy from the environment could not reach this machine's loopback.
        remote = httpx.URL(base).host not in LOOPBACK_HOSTS
        with httpx.Client(
            base_url=base,
            headers=headers,
            verify=tls_verify(tls_ca),
            timeout=TIMEOUT_SECONDS,
            trust_env=remote,
        ) as client:
            yield client
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InstepError(f"{url!r} is not a URL such as http://127.0.0.1:8000.") from error
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        if "[SSL" in str(error):
            raise InstepError(
                f"TLS with {base} failed: {error}. Check the host's name, and pass the server's "
                "authority as --tls-ca. For a server without TLS, use http://."
            ) from error
        raise InstepError(
            f"No server answers at {base}. Start one with `instep serve MODEL`, or pass --url."
        ) from error
    except httpx.HTTPError as error:
        plain = base.startswith("http:")
        hint = " If the server has TLS, use https://." if plain else ""
        reason = str(error).rstrip(".")
        raise InstepError(f"The connection to {base} failed: {reason}.{hint}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise InstepError(f"The reply from {base} is not an instep server's.") from error


def tls_verify(tls_ca: Path | None) -> "ssl.SSLContext | bool":
    """The certificates to trust, as httpx's `verify`."""
    import ssl

    from instep_core.keys import read_certificates

    if tls_ca is None:
        return True
    return ssl.create_default_context(cadata=read_certificates("--tls-ca", tls_ca))


def raise_for_error(response: "httpx.Response") -> "httpx.Response":
    if not response.is_success:
        response.read()
        raise RefusedError(response.json()["error"]["message"])
    return response
