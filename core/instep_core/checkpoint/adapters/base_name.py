"""Tells from their names that an adapter is for another model of the same shape."""

import logging
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import ConfigError, quote

_log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::[\w.-]+)?")
_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
# What publishers add to the name of a converted or quantised copy.
_PACKAGING = re.compile(
    r"(?<![a-z0-9])(?:hf|meta|unsloth|gguf|awq|gptq|bnb|autoround|modelopt|quantized|dynamic|static"
    r"|block|(?:int|bf|(?:nv|mx)?fp|n?f)\d+|\d+-?bits?|w\d+a\d+|i?q\d(?:_[a-z0-9]{1,3})*)(?![a-z0-9])"
)


def check_base_name(base: str, model: ModelFiles, served_names: Collection[str]) -> None:
    """Refuses only between two names on the hub, since a folder may be called anything."""
    own = _on_hub(model.location)
    names = {own or model.name, *served_names}
    if not base or _words(base) in map(_words, names):
        return
    if own and (theirs := _on_hub(base)):
        raise ConfigError(
            f"It is for another base model: it was trained on {quote(theirs, 200)}, and this is "
            f"{own!r}. To apply it anyway, add that name to --served-model-name."
        )
    _log.warning("An adapter that was trained on %r is applied to %r", base, own or model.name)


def hub_identity(model: str) -> str:
    """Equal for all revisions and formats of a model on the hub. Empty for a folder."""
    return "-".join(_words(model)) if _on_hub(model) else ""


def _on_hub(name: str) -> str | None:
    if cached := _IN_HUB_CACHE.search(name):
        return "/".join(cached.groups())
    found = _HUB_NAME.fullmatch(name)
    return found[1] if found else None


def _words(name: str) -> list[str]:
    """Those that say which model it is. Some publishers put the first owner's name in front."""
    last = PurePosixPath(_on_hub(name) or name).name.lower()
    return sorted(
        re.findall(r"[a-z]+|\d+", re.sub(r"^[a-z-]+_(?=[a-z])", "", _PACKAGING.sub("", last)))
    )
