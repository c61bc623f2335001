"""Turns declared settings into flags and `INSTEP_` variables, and parses their values."""

import functools
import inspect
import ipaddress
import math
import os
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Annotated, Any, get_args

import typer

from instep._settings import settings_for
from instep_core.settings import (
    Fraction,
    Integer,
    IntegerOrAuto,
    IpAddress,
    Kind,
    ListOf,
    OneOf,
    Repeated,
    Seconds,
    Setting,
    Size,
    Switch,
    Text,
)

Subcommand = Callable[..., None]

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)
_MARKDOWN_LINK = re.compile(r"\[([^]]*)]\([^)]*\)")


def with_settings(command: Subcommand) -> Subcommand:
    """Gives a subcommand a flag for each setting that is declared for it.

    Its `**given` receives those that a flag or a variable set, parsed. The defaults of the rest
    are left to the config classes.
    """
    settings = settings_for(command.__name__)
    *own, _ = inspect.signature(command).parameters.values()
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [*own, context, *map(_parameter, settings)]

    @functools.wraps(command)
    def run(context: typer.Context, **values: Any) -> None:
        for setting in settings:
            value = values.pop(setting.name)
            if _source(context, setting.name) != "DEFAULT":
                values[setting.name] = _parse(setting.kind, value)
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def default_text(setting: Setting) -> str | None:
    """The default as a user would write it, or in words."""
    if setting.unset or setting.default in (None, ()) or isinstance(setting.kind, Switch):
        return setting.unset
    if isinstance(setting.kind, Size) and setting.default % 2**30 == 0:
        return f"{setting.default // 2**30}GiB"
    if isinstance(setting.kind, Size) and setting.default % 2**20 == 0:
        return f"{setting.default // 2**20}MiB"
    return str(setting.default).removesuffix(".0")


def _parameter(setting: Setting) -> inspect.Parameter:
    kind = setting.kind
    bounds: dict[str, Any] = {}
    annotation: Any = str
    match kind:
        case Integer():
            annotation, bounds = int, {"min": kind.min, "max": kind.max}
        case Seconds():
            annotation, bounds = float, {"min": kind.min}
        case Fraction():
            annotation = float
        case Switch():
            annotation = bool
        case OneOf():
            annotation = kind.literal
        case ListOf() | Repeated():
            annotation = list[str]

    def check(context: typer.Context, value: Any) -> Any:
        if isinstance(kind, Repeated) and _source(context, setting.name) == "ENVIRONMENT":
            value = [os.environ[str(setting.variable)]]  # The parser split it at spaces.
        if value is not None:
            _parse(kind, value)  # Now, so that the error names the flag.
        return value

    sentences = [setting.help, *(f"Also spelt {alias}." for alias in setting.flags[1:])]
    if default := default_text(setting):
        sentences.append(f"Default: {default}.")
    option = typer.Option(
        *setting.flags,
        envvar=setting.variable,
        show_envvar=False,
        metavar=kind.metavar,
        help=_plain(" ".join(sentences)),
        show_default=False,
        rich_help_panel=setting.group.title,
        callback=check,
        **bounds,
    )
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[annotation | None, option],
    )


def _source(context: typer.Context, name: str) -> str:
    source = context.get_parameter_source(name)
    return source.name if source else "DEFAULT"


def _plain(markdown: str) -> str:
    return _MARKDOWN_LINK.sub(r"\1", markdown).replace("`", "")


def parse_texts(kind: Kind, texts: Sequence[str]) -> Any:
    """Parses a setting that comes from a file, with the checks that its flag has."""
    if isinstance(kind, ListOf | Repeated):
        return _parse(kind, texts)
    if len(texts) != 1:
        raise typer.BadParameter(f"it has {len(texts)} values, and takes one.")
    [text] = texts
    match kind:
        case Integer(low, high):
            if not re.fullmatch("-?[0-9]{1,18}", text) or not low <= int(text) <= (high or 2**63):
                bounds = f"from {low} to {high}" if high else f"from {low} up"
                raise typer.BadParameter(f"{text!r} is not a whole number {bounds}.")
            return int(text)
        case Seconds() | Fraction():
            try:
                number = float(text)
            except ValueError:
                raise typer.BadParameter(f"{text!r} is not a number.") from None
            if isinstance(kind, Seconds) and number < kind.min:
                raise typer.BadParameter(f"{text} is less than {kind.min:g}.")
            return _parse(kind, number)
        case Switch():
            if text.lower() not in ("true", "false"):
                raise typer.BadParameter(f"{text!r} is neither true nor false.")
            return text.lower() == "true"
        case OneOf(literal) if text not in get_args(literal):
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(get_args(literal))}.")
    return _parse(kind, text)


def _parse(kind: Kind, value: Any) -> Any:
    """The value as the config holds it. The parser has checked numbers' ranges and choices."""
    match kind:
        case Seconds() if not math.isfinite(value):
            raise typer.BadParameter(f"{value} is not a number of seconds.")
        case Fraction() if not 0 < value <= 1:
            raise typer.BadParameter(f"{value} is not above 0 and at most 1.")
        case IntegerOrAuto(low) if value != "auto":
            if not re.fullmatch("[0-9]{1,9}", value) or int(value) < low:
                raise typer.BadParameter(f"{value!r} is neither auto nor a number from {low} up.")
            return int(value)
        case Size():
            return _size(value)
        case Text():
            return (value or None) if kind.empty_means_unset else not_blank(value)
        case IpAddress():
            return _ip_address(value)
        case ListOf():
            return _integers(value) if kind.item is int else words(value)
        case Repeated():
            # A secret is checked later, since an error here would quote its variable.
            return tuple(value if kind.secret else map(not_blank, value))
    return value


def not_blank(value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise typer.BadParameter("it is empty.")
    return value


def words(values: str | Sequence[str] | None) -> tuple[str, ...]:
    """The items of a list, separated by commas or spaces, from each value of a repeated flag."""
    text = values if isinstance(values, str) else " ".join(values or ())
    return tuple(text.replace(",", " ").split())


def _integers(values: Sequence[str]) -> tuple[int, ...]:
    for text in values:
        if not (words(text) and all(map(str.isdecimal, words(text)))):
            raise typer.BadParameter(
                f"{text!r} is not a list of numbers; expected one such as 2,16,29."
            )
    return tuple(map(int, words(values)))


def _size(text: str) -> int:
    """In bytes. As in Kubernetes, 1M is a million and 1Mi is 2**20."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise typer.BadParameter(f"{text!r} is not a size; expected one such as 64MiB or 2GB.")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def _ip_address(text: str) -> str:
    try:
        if not ipaddress.ip_address(text).is_unspecified:
            return text
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not one IP address of this machine.")


ModelArgument = Annotated[
    str,
    typer.Argument(
        envvar="INSTEP_MODEL",
        metavar="MODEL",
        help="A Hugging Face name, a folder of safetensors, a GGUF file or owner/repo:Q4_K_M.",
        callback=not_blank,
    ),
]
