"""Checks the keywords of `LLM`, and builds the worker's and the router's configs from them."""

import math
import os
from collections.abc import Mapping
from typing import Any, get_args

from instep._api.arguments import given_options
from instep._local.settings import Settings
from instep._settings import model_configs, settings_for
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.settings import (
    Fraction,
    Integer,
    IntegerOrAuto,
    Kind,
    ListOf,
    OneOf,
    Repeated,
    Seconds,
    Size,
    Text,
)
from instep_router.config import RouterConfig

_TEXT = Text("TEXT")


def read_settings(
    model: object, keywords: Mapping[str, object]
) -> tuple[EngineConfig, RouterConfig]:
    given, checked = given_options(keywords, Settings), {}
    model_name = _checked("model", _TEXT, model)
    settings = settings_for("LLM")
    for setting in settings:
        names = [name for name in (setting.name, *setting.aliases) if name in given]
        if len(names) > 1:
            raise ConfigError(f"{' and '.join(names)} are the same setting. Set only one of them.")
        for name in names:
            checked[setting.name] = _checked(name, setting.kind, given[name])
    for setting in settings:
        if setting.name in checked and setting.needs and setting.needs not in checked:
            raise ConfigError(
                f"{setting.name} is set without {setting.needs}. Set {setting.needs} too."
            )
    return model_configs(model_name, checked)


def _checked(name: str, kind: Kind, value: Any) -> Any:
    """The value, in the form that the config holds."""
    match kind:
        case Integer(low, high):
            if type(value) is int and low <= value <= (math.inf if high is None else high):
                return value
            expected = f"an integer from {low} " + ("up" if high is None else f"to {high}")
        case IntegerOrAuto(low):
            if value == "auto" or (type(value) is int and value >= low):
                return value
            expected = f"'auto', or an integer from {low} up"
        case Size():
            return _checked(name, Integer(0), value)
        case Seconds(low):
            if isinstance(value, int | float) and low <= value < math.inf:
                return value
            expected = f"seconds from {low} up"
        case Fraction():
            if type(value) in (int, float) and 0 < value <= 1:
                return value
            expected = "a number above 0 and up to 1"
        case OneOf(literal):
            if value in get_args(literal):
                return value
            expected = f"one of {', '.join(get_args(literal))}"
        case ListOf(item):
            if isinstance(value, list | tuple) and all(type(each) is item for each in value):
                return tuple(value)
            expected = f"a list of {item.__name__}"
        case Repeated(pairs=True) if isinstance(value, Mapping):
            if all(isinstance(key, str) and "=" not in key for key in value):
                return tuple(f"{key}={_checked(name, _TEXT, each)}" for key, each in value.items())
            expected = "names without '=' as its keys"
        case Repeated(pairs=True) if value in ([], ()):
            return ()
        case Repeated():
            values = value if isinstance(value, list | tuple) and value else [value]
            return tuple(_checked(name, _TEXT, each) for each in values)
        case _:
            if isinstance(value, str | os.PathLike) and os.fspath(value).strip():
                return os.fspath(value)
            expected = "a name or a path"
    raise ConfigError(f"{name} is {value!r}; expected {expected}.")
