"""Gets an image's bytes out of a data URL, or from a host that the operator has listed."""

import asyncio
import binascii
from collections.abc import Sequence

import httpx

from instep_core.errors import ConfigError, quote
from instep_router.config import MAX_IMAGE_REDIRECTS, RouterConfig
from instep_router.prompts.images.errors import ImageError

_USUAL_PORTS = {"http": 80, "https": 443}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = {form % byte: bytes([byte]) for byte in b"+/=\r\n" for form in (b"%%%02X", b"%%%02x")}
# Without compression on the way, the limit on what arrives bounds memory too.
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "instep"}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    """The declared media type is ignored: clients often get it wrong, and the bytes tell."""
    head, comma, payload = url.partition(",")
    if not comma or not head.lower().endswith(";base64"):
        raise ImageError(f"has the URL {quote(url[:99])}; expected data:image/png;base64,...")
    try:
        text = payload.encode("ascii")
        # A general decoder would make an object of each escape, and there may be millions.
        for escape, character in _ESCAPES.items() if b"%" in text else ():
            text = text.replace(escape, character)
        text = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise ImageError(
            f"has a data URL whose data, {quote(payload[:99])}, is not valid base64."
        ) from None


def parse_hosts(hosts: Sequence[str]) -> frozenset[tuple[str, int]]:
    """A host that is listed without a port is allowed the usual two."""
    allowed = set()
    for entry in hosts:
        try:
            # This scheme has no usual port, so whichever port is written is kept.
            url = httpx.URL(f"listed://{entry}")
        except (httpx.InvalidURL, ValueError):
            url = httpx.URL()
        if not url.host or any(character in entry for character in "/@?#*% "):
            raise ConfigError(
                f"--image-hosts has {entry!r}; expected a host or host:port, such as "
                "images.example.com, with no scheme, path or wildcard."
            )
        ports = _USUAL_PORTS.values() if url.port is None else (url.port,)
        allowed |= {(url.host, port) for port in ports}
    return frozenset(allowed)


class Fetcher:
    def __init__(self, config: RouterConfig) -> None:
        self._allowed = parse_hosts(config.image_hosts)
        self._max_bytes = config.max_body_bytes
        self._seconds = config.image_timeout
        # Reading the certificates takes too long for the event loop.
        self._tls = httpx.create_ssl_context() if self._allowed else True

    async def fetch(self, address: str) -> bytes:
        try:
            url = self._checked(httpx.URL(address), "is at")
            async with (
                asyncio.timeout(self._seconds),
                # A client of its own, so that no cookie passes from one caller to another.
                httpx.AsyncClient(
                    headers=_HEADERS,
                    verify=self._tls,
                    trust_env=False,
                    timeout=None,
                ) as client,
            ):
                return await self._follow(client, url)
        except TimeoutError:
            raise ImageError(f"did not arrive within {self._seconds:g} seconds.") from None
        except (httpx.InvalidURL, ValueError):
            raise ImageError(f"has the malformed URL {quote(address[:99])}.") from None
        except httpx.HTTPError as error:
            raise ImageError(f"could not be fetched: {quote(str(error) or error)}.") from None

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(MAX_IMAGE_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await self._read(response)
                url = self._checked(response.next_request.url, "was redirected to")
        raise ImageError(f"was redirected more than {MAX_IMAGE_REDIRECTS} times.")

    async def _read(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise ImageError(f"could not be fetched: its host answered {response.status_code}.")
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > self._max_bytes:
                raise ImageError(f"has more than {self._max_bytes} bytes, which is the limit.")
        return bytes(data)

    def _checked(self, url: httpx.URL, relation: str) -> httpx.URL:
        if url.scheme not in _USUAL_PORTS:
            raise ImageError(
                f"{relation} {quote(str(url))}; expected a URL that begins with data:, http:// "
                "or https://."
            )
        port = _USUAL_PORTS[url.scheme] if url.port is None else url.port
        if (url.host, port) not in self._allowed:
            raise ImageError(
                f"{relation} {quote(url.host)} port {port}, which this server does not fetch "
                "from. Send the image itself, or list its host with --image-hosts."
            )
        return url
