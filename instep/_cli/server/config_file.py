"""Reads the YAML file of `instep serve --config`."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
import yaml

from instep._cli.flags import parse_texts
from instep._settings import settings_for
from instep_core.errors import ConfigError, quote
from instep_core.settings import MODEL, PROMPTS, WORKER, Setting

MAX_FILE_BYTES = 2**20

# Beside the groups that describe a model, these may differ between models.
_ALSO_PER_MODEL = frozenset(
    {
        "workers",
        "min_workers",
        "max_workers",
        "prefill_workers",
        "prefill_tensor_parallel",
        "prefill_pipeline_parallel",
        "prefill_threshold",
        "routing",
        "max_queued_requests",
        "stall_timeout",
        "load_timeout",
        "placement_timeout",
    }
)
_NO_VALUE = ("", "~", "null")


@dataclass(frozen=True, slots=True)
class ModelEntry:
    source: str
    given: dict[str, Any]
    """Its own settings, parsed as flags are."""


@dataclass(frozen=True, slots=True)
class ConfigFile:
    given: dict[str, Any]
    """The settings at the top level."""
    models: list[ModelEntry]


def is_per_model(setting: Setting) -> bool:
    return setting.group in (MODEL, WORKER, PROMPTS) or setting.name in _ALSO_PER_MODEL


def read_config_file(path: Path) -> ConfigFile:
    """Raises ConfigError with the line at fault."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read --config {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"--config {path} is larger than the limit of {MAX_FILE_BYTES} bytes.")
    try:
        # Nodes keep their lines and their text, so that a revision such as 0123 stays as written.
        root = yaml.compose(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: this is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"--config {path} is not YAML text, or is nested too deeply.") from None
    if root is None:
        raise ConfigError(f"--config {path} is empty; expected a list under `models`.")
    return _Reader(path).file(root)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._settings = {
            name: each for each in settings_for("serve") for name in (each.name, *each.aliases)
        }

    def file(self, root: yaml.Node) -> ConfigFile:
        entries = self._mapping(root, "settings, and a list under `models`")
        _, models = entries.pop("models", (None, None))
        if "model" in entries:
            raise self._error(entries["model"][0], "`model` belongs in an item of `models`")
        given = self._given(entries, in_model=False)
        if not isinstance(models, yaml.SequenceNode) or not models.value:
            raise self._error(models or root, "expected a list of models under `models`")
        return ConfigFile(given, [self._model(node) for node in models.value])

    def _model(self, node: yaml.Node) -> ModelEntry:
        if isinstance(node, yaml.ScalarNode):
            return ModelEntry(self._text("model", node), {})
        entries = self._mapping(node, "a model, such as `model: owner/name`")
        _, source = entries.pop("model", (None, None))
        given = self._given(entries, in_model=True)
        if source is None:
            raise self._error(node, "`model` is missing; expected a hub name, a folder or a file")
        return ModelEntry(self._text("model", source), given)

    def _mapping(self, node: yaml.Node, expected: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """The nodes of each key and value, by the setting's own name."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"expected {expected}")
        entries = {}
        for key, value in node.value:
            name = self._text("a key", key).replace("-", "_")
            name = self._settings[name].name if name in self._settings else name
            if name in entries:
                raise self._error(key, f"{quote(key.value)} is given twice")
            entries[name] = key, value
        return entries

    def _given(
        self, entries: dict[str, tuple[yaml.Node, yaml.Node]], *, in_model: bool
    ) -> dict[str, Any]:
        given = {}
        for name, (key, value) in entries.items():
            if (setting := self._settings.get(name)) is None:
                known = [*self._settings, "model" if in_model else "models"]
                close = difflib.get_close_matches(name[:100], known, 1)
                hint = f"Did you mean {close[0].replace('_', '-')}?" if close else ""
                raise self._error(key, f"there is no setting {quote(key.value)}", hint)
            if in_model and not is_per_model(setting):
                raise self._error(
                    key, f"{key.value} is for the whole server", "Move it to the top level."
                )
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            try:
                given[name] = parse_texts(setting.kind, [self._text(key.value, i) for i in items])
            except typer.BadParameter as error:
                raise self._error(value, f"{key.value}: {error.message.rstrip('.')}") from None
        return given

    def _text(self, what: str, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(
                node, f"{what} is a list or a mapping; expected a value as its flag takes"
            )
        if not node.value.strip() or (node.value in _NO_VALUE and not node.style):
            raise self._error(node, f"{what} has no value")
        return str(node.value)

    def _error(self, node: yaml.Node, problem: str, advice: str = "") -> ConfigError:
        line = node.start_mark.line + 1
        return ConfigError(f"{self._path}, line {line}: {problem}. {advice}".strip())
