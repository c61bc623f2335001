"""Regular expressions for what a JSON schema asks of a string."""

import re
from collections.abc import Iterator

ANY_TEXT = "(?s:.*)"

_HEX = "[0-9a-fA-F]"
_DATE = (
    "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])"
    "|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_URI_PART = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6_groups(least: int, most: int) -> str:
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if not most else groups if least else f"({groups})?"


_IPV6 = "|".join(
    [_ipv6_groups(8, 8), *(f"{_ipv6_groups(n, n)}::{_ipv6_groups(0, 7 - n)}" for n in range(8))]
)

# The formats of JSON Schema that llguidance enforces in JSON. Bare text needs them spelled out.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}
# pydantic names these with no pattern beside them, and refuses other text.
OTHER_FORMATS = {
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
}

# Patterns with look-ahead that libraries write, and ones without that allow nothing more.
_REWRITTEN = {
    # The start of an email address in zod 4.0 and 4.1.
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@"
    ),
    # A duration in zod.
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": f"^{STANDARD_FORMATS['duration']}$",
    # A Decimal in pydantic 2.12.
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)
_GROUP_START = re.compile(r"\((\?:|(?!\?))")
_MAX_NESTED = 16


def looks_around(pattern: str) -> bool:
    return bool(re.search(r"(?<!\\)\(\?<?[=!]", pattern))


def without_lookahead(pattern: str) -> list[str]:
    """Patterns that must all be found, in place of one. A look-ahead at the start is its own."""
    for known, rewritten in _REWRITTEN.items():
        if pattern.startswith(known):
            return [rewritten + pattern[len(known) :]]
    found = []
    if len(_alternatives(pattern)) == 1:
        while pattern.startswith("^(?=") and (end := _group_end(pattern[1:])):
            found.append("^" + _grouped(pattern[4:end]))
            pattern = "^" + pattern[end + 1 :]
    return [*found, pattern]


def whole_match(pattern: str, depth: int = 0) -> str:
    """A schema's pattern may be found anywhere in a string. The result has to match all of it."""
    options = []
    for option in _alternatives(pattern):
        pieces = _PIECE.findall(option)
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        body = "".join(pieces[starts : len(pieces) - ends])
        group = _GROUP_START.match(body)
        if group and _group_end(body) == len(body) and depth < _MAX_NESTED:
            inner = _alternatives(body[group.end() : -1])
            anchored = (
                "^" * starts + text.removeprefix("^" * starts) + "$" * (ends and text[-1:] != "$")
                for text in inner
            )
            if any(piece in ("^", "$") for piece in _PIECE.findall(body)):
                options.append(whole_match("|".join(anchored), depth + 1))
                continue
        options.append(f"{'' if starts else ANY_TEXT}(?:{body}){'' if ends else ANY_TEXT}")
    return "|".join(options)


def _grouped(pattern: str) -> str:
    return pattern if len(_alternatives(pattern)) == 1 else f"(?:{pattern})"


def _alternatives(pattern: str) -> list[str]:
    bars = [end for piece, end, depth in _scan(pattern) if piece == "|" and not depth]
    spans = zip([0, *bars], [*bars, len(pattern) + 1], strict=True)
    return [pattern[start : end - 1] for start, end in spans]


def _group_end(pattern: str) -> int:
    """One past the bracket that closes the group at the start, or 0."""
    return next((end for piece, end, depth in _scan(pattern) if piece == ")" and not depth), 0)


def _scan(pattern: str) -> Iterator[tuple[str, int, int]]:
    """Each character, escape or class; where it ends; and how many groups are open there."""
    depth = 0
    for piece in _PIECE.finditer(pattern):
        depth += (piece[0] == "(") - (piece[0] == ")")
        yield piece[0], piece.end(), depth
