"""Shows text from a model, a server or a file with its terminal control codes escaped."""

import sys

_C0, _DELETE_AND_C1 = range(0x20), range(0x7F, 0xA0)
_VISIBLE = {code: f"\\x{code:02x}" for code in (*_C0, *_DELETE_AND_C1) if chr(code) not in "\n\t"}
# A carriage return is dropped: alone it overwrites the line, and before "\n" it adds nothing.
_VISIBLE[ord("\r")] = ""


def printable(text: str) -> str:
    """Spells out control characters. It works by character, so a stream may be cut anywhere."""
    return text.translate(_VISIBLE)


def print_error(message: str) -> None:
    print("instep: error:", *printable(message).split(), file=sys.stderr)
