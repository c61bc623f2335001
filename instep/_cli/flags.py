"""Declares flags, and reads the values that are more than a plain number or text."""

import functools
import inspect
import ipaddress
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from decimal import Decimal
from typing import Any

import typer

MAX_PORT = 65535

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


def option(
    name: str, help: str, metavar: str | None = None, **checks: float | Callable[..., Any]
) -> Any:
    """A flag, and the environment variable of the same name."""
    variable = "INSTEP_" + name.upper().replace("-", "_")
    settings: dict[str, Any] = {"envvar": variable, "help": help, "metavar": metavar, **checks}
    return typer.Option(f"--{name}", show_envvar=False, **settings)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass becomes a flag for each field, in a panel of help."""
    flat, groups = [], {}
    for parameter in inspect.signature(command).parameters.values():
        members = [parameter]
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            members = list(inspect.signature(group).parameters.values())
            groups[parameter.name] = group, [member.name for member in members]
            for member in members:
                member.annotation.__metadata__[0].rich_help_panel = group.__doc__
        flat += members

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {
            name: group(**{member: values.pop(member) for member in members})
            for name, (group, members) in groups.items()
        }
        command(**values, **built)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def text_option(name: str, help: str, metavar: str) -> Any:
    return option(name, help, metavar, callback=not_blank)


def list_option(name: str, help: str, metavar: str, *, secret: bool = False) -> Any:
    """A flag that may be repeated. Its variable holds one value, which may have spaces."""

    def read(context: typer.Context, flag: typer.CallbackParam, values: Any) -> Any:
        source = context.get_parameter_source(flag.name or "")
        if source and source.name == "ENVIRONMENT":
            values = [os.environ[str(flag.envvar)]]
        # A refusal here would quote the variable.
        for value in () if secret else values or ():
            not_blank(value)
        return values

    return option(name, help, metavar, callback=read)


def seconds_option(name: str, help: str, least: float) -> Any:
    return option(name, help, "SECONDS", min=least, callback=finite)


def size_option(name: str, help: str) -> Any:
    return option(name, help, "SIZE", callback=valid_size)


def port_option(name: str, help: str, least: int = 0) -> Any:
    return option(name, help, "PORT", min=least, max=MAX_PORT)


def ip_address(text: str | None) -> str | None:
    try:
        if text is None or not ipaddress.ip_address(text).is_unspecified:
            return text
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not one IP address of this machine.")


def fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise typer.BadParameter(f"{value} is not above 0 and at most 1.")
    return value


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


def words(values: str | Sequence[str] | None) -> tuple[str, ...]:
    """Separated by commas or spaces, in one value or in each of a repeated flag."""
    text = values if isinstance(values, str) else " ".join(values or ())
    return tuple(text.replace(",", " ").split())


def layer_numbers(values: list[str] | None) -> list[str] | None:
    for text in values or ():
        if not (words(text) and all(map(str.isdecimal, words(text)))):
            raise typer.BadParameter(
                f"{text!r} is not a list of layers; expected one such as 2,16,29."
            )
    return values
