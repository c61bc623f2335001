"""Serves the page as one document, under a policy that lets only its own code run.

With its style and scripts inside, it loads under any path prefix, and cannot mix the files of two
versions while routers are upgraded.
"""

import hashlib
import re
from base64 import b64encode
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

PAGE_PATH = "/"

_FILES = files(__package__) / "page"
_INCLUDED = re.compile(
    r'<script src="([\w.]+)"></script>|<link rel="stylesheet" href="([\w.]+)">', re.ASCII
)


def ui_routes() -> APIRouter:
    routes = APIRouter()
    document, policy = _assemble()
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }

    @routes.api_route(PAGE_PATH, methods=["GET", "HEAD"])
    async def page() -> HTMLResponse:
        return HTMLResponse(document, headers=headers)

    return routes


def _assemble() -> tuple[str, str]:
    """The document with its files inlined, and the policy that names them by their hashes."""
    hashes: dict[str, list[str]] = {"script": [], "style": []}

    def inline(found: re.Match[str]) -> str:
        tag = "script" if found[1] else "style"
        text = (_FILES / (found[1] or found[2])).read_text("utf-8")
        hashes[tag].append(f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
        return f"<{tag}>{text}</{tag}>"

    document = _INCLUDED.sub(inline, (_FILES / "index.html").read_text("utf-8"))
    directives = (
        "default-src 'none'",
        *(f"{tag}-src {' '.join(allowed)}" for tag, allowed in hashes.items()),
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # The browser then refuses to parse any string as HTML.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return document, "; ".join(directives)
