"""Reasoning inside a field that clients send back unread, such as a signature.

It is the caller's own answer, so it is encoded and not encrypted.
"""

import base64

_PREFIX = "instep.text."


def pack_text(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_text(packed: str) -> str:
    """Empty if `pack_text` did not write it. Raises ValueError if it is damaged."""
    if not packed.startswith(_PREFIX):
        return ""
    return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
