"""The signature of a thinking block, which clients send back unread. It proves nothing."""

import base64
import hashlib

_CARRIES_TEXT = "instep.text."


def sign(thinking: str, *, omitted: bool) -> str:
    """Where the block leaves its text out, the signature carries it to the next turn."""
    data = thinking.encode()
    if omitted:
        return _CARRIES_TEXT + base64.b64encode(data).decode()
    # Clients drop a block whose signature is empty.
    return hashlib.sha256(data).hexdigest()


def carried_text(signature: str) -> str:
    """Empty for any other signature, such as Anthropic's. Raises ValueError for a damaged one."""
    if not signature.startswith(_CARRIES_TEXT):
        return ""
    return base64.b64decode(signature.removeprefix(_CARRIES_TEXT), validate=True).decode()
