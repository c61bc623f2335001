"""Adapters' names, and the values of `--lora`."""

import re
from collections.abc import Collection
from pathlib import Path

from instep_core.checkpoint.adapters.base_name import hub_identity
from instep_core.errors import ConfigError, InvalidRequestError, quote
from instep_router.config import MAX_ADAPTERS, RouterConfig

# No commas, since the gateway's gauge lists names with them.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,127}")


def check_name(name: str, model_names: Collection[str]) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"The adapter's name is {quote(name)}; expected up to 128 letters, digits and _.:/@+- "
            "that start with a letter or digit.",
            "lora_name",
        )
    if name in model_names:
        raise InvalidRequestError(
            f"The adapter's name {name!r} is that of a model. Choose another.", "lora_name"
        )


def registry_name(config: RouterConfig) -> str:
    """An upgrade or a canary may serve another base under one name, and gets its own adapters."""
    return f"{config.model_name!a}:{hub_identity(config.model)}"


def declared_sources(config: RouterConfig) -> dict[str, str]:
    """The source of each `--lora`, by name. A local path is made absolute."""
    if len(config.lora) > MAX_ADAPTERS:
        raise ConfigError(f"--lora is given {len(config.lora)} times; the limit is {MAX_ADAPTERS}.")
    sources: dict[str, str] = {}
    for value in config.lora:
        name, _, source = value.partition("=")
        if not source.strip():
            raise ConfigError(
                f"--lora is {quote(value)}; expected NAME=SOURCE, such as sql=./adapters/sql."
            )
        try:
            check_name(name, config.model_names)
        except InvalidRequestError as error:
            raise ConfigError(f"--lora: {error}") from None
        if name in sources:
            raise ConfigError(f"--lora names {name!r} twice. Give each adapter its own name.")
        path = Path(source).expanduser()
        sources[name] = str(path.absolute()) if path.exists() else source
    return sources
