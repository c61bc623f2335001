"""Declares flags, and reads the values that are more than a plain number or text."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import typer

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


def option(
    name: str, help: str, metavar: str | None = None, **checks: int | Callable[[Any], Any]
) -> Any:
    """A flag, and the environment variable of the same name."""
    variable = "INSTEP_" + name.upper().replace("-", "_")
    settings: dict[str, Any] = {"envvar": variable, "help": help, "metavar": metavar, **checks}
    return typer.Option(f"--{name}", show_envvar=False, **settings)


def not_blank(value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise typer.BadParameter("it is empty.")
    return value


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number of seconds.")
    return value


def size(text: str) -> int:
    """In bytes. As in Kubernetes, 1M is a million and 1Mi is 2**20."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise typer.BadParameter(f"{text!r} is not a size; expected one such as 64MiB or 2GB.")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def valid_size(text: str | None) -> str | None:
    if text is not None:
        size(text)
    return text


def words(text: str | None) -> tuple[str, ...]:
    """Separated by commas or spaces."""
    return tuple((text or "").replace(",", " ").split())


def layer_numbers(text: str | None) -> str | None:
    if text is not None and not (words(text) and all(map(str.isdecimal, words(text)))):
        raise typer.BadParameter(f"{text!r} is not a list of layers; expected one such as 2,16,29.")
    return text
