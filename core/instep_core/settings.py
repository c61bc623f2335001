"""Declares a setting once, as a field of a config dataclass, with its type, bounds and help.

    threads: int | None = setting(WORKER, Integer(1, 1024), None, "Threads for each worker.")

The flag (`--threads`), its variable (`INSTEP_THREADS`) and the keyword of `LLM` are built from
that. `make format` then updates the Helm chart's list of flags and the tables in the docs.
Only the standard library is used here, since the engine must run on a host without pydantic.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

MAX_PORT = 65535

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """A heading in `--help` and in the docs. It also says what takes its settings."""

    title: str
    used_by: tuple[str, ...]
    """Subcommands of `instep`, and `LLM`."""


MODEL = Group("Model", ("serve", "run", "LLM"))
WORKER = Group("Each worker", ("serve", "run", "LLM"))
PROMPTS = Group("Prompts", ("serve", "run", "LLM"))
CONTEXTS = Group("Contexts", ("serve", "LLM"))
FRONTENDS = Group("HTTP and gRPC", ("serve",))
ACCESS = Group("Access", ("serve",))
CLUSTER = Group("Cluster", ("serve",))
PROCESS = Group("This process", ("serve", "node"))
NODE = Group("This node", ("node",))
GROUPS = (MODEL, WORKER, PROMPTS, CONTEXTS, FRONTENDS, ACCESS, CLUSTER, PROCESS, NODE)


# The kinds of value. `metavar` is what stands for the value in `--help`.


@dataclass(frozen=True)
class Integer:
    min: int
    max: int | None = None
    metavar: str = "N"


@dataclass(frozen=True)
class IntegerOrAuto:
    min: int
    metavar: str = "N"


@dataclass(frozen=True)
class Seconds:
    min: float
    metavar: str = "SECONDS"


@dataclass(frozen=True)
class Fraction:
    """Above 0, and at most 1."""

    metavar: str = "SHARE"


@dataclass(frozen=True)
class Size:
    """Bytes. A flag's value may have a unit, such as 64MiB."""

    metavar: str = "SIZE"


@dataclass(frozen=True)
class OneOf:
    literal: Any
    """The `Literal` type that lists the values."""
    metavar: None = None


@dataclass(frozen=True)
class Text:
    metavar: str
    path: bool = False
    """Whether it may name a file, and so be a `Path` in Python."""
    empty_means_unset: bool = False


@dataclass(frozen=True)
class Switch:
    """A flag that takes no value. Its default is False."""

    metavar: None = None


@dataclass(frozen=True)
class IpAddress:
    metavar: str = "IP"


@dataclass(frozen=True)
class ListOf:
    """Items separated by commas or spaces. The flag may also be repeated."""

    item: type[str] | type[int]
    metavar: str


@dataclass(frozen=True)
class Repeated:
    """A flag that is repeated for each value, since a value may hold commas and spaces."""

    metavar: str
    secret: bool = False
    pairs: bool = False
    """Whether each value is `NAME=PATH`, so that Python may give a mapping."""


Kind = (
    Integer
    | IntegerOrAuto
    | Seconds
    | Fraction
    | Size
    | OneOf
    | Text
    | Switch
    | IpAddress
    | ListOf
    | Repeated
)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What `setting` declared about one field."""

    name: str
    """As a keyword of `LLM`."""
    field: str
    group: Group
    kind: Kind
    default: Any
    help: str
    unset: str | None
    aliases: tuple[str, ...]
    needs: str | None
    has_variable: bool
    in_chart: bool

    @property
    def flags(self) -> tuple[str, ...]:
        """Its own flag, then its aliases."""
        return tuple(map(flag_of, (self.name, *self.aliases)))

    @property
    def variable(self) -> str | None:
        return f"INSTEP_{self.name.upper()}" if self.has_variable else None


def setting(
    group: Group,
    kind: Kind,
    default: T,
    help: str,
    *,
    name: str | None = None,
    unset: str | None = None,
    aliases: tuple[str, ...] = (),
    needs: str | None = None,
    has_variable: bool = True,
    in_chart: bool = True,
    repr: bool = True,
) -> T:
    """A dataclass field that users can set.

    `help` is Markdown, for docs/serving.md; `--help` shows it without the markup. `name` is the
    field's unless given. `unset` describes the default in words. `aliases` are vLLM's names for
    the same thing. `needs` names a setting without which this one is refused. `in_chart=False`
    keeps the flag out of the Helm chart's `extraArgs`.
    """
    declaration = {
        "name": name,
        "group": group,
        "kind": kind,
        "help": help,
        "unset": unset,
        "aliases": aliases,
        "needs": needs,
        "has_variable": has_variable,
        "in_chart": in_chart,
    }
    return dataclasses.field(default=default, repr=repr, metadata={"setting": declaration})


def settings_of(config: Any) -> Iterator[Setting]:
    for field in dataclasses.fields(config):
        if declaration := field.metadata.get("setting"):
            named = declaration | {"name": declaration["name"] or field.name}
            yield Setting(field=field.name, default=field.default, **named)


def build_config(config: type[T], given: Mapping[str, Any], **fields: Any) -> T:
    """A `config` from those of the `given` settings that it declares. `fields` override them."""
    own = {each.field: given[each.name] for each in settings_of(config) if each.name in given}
    return config(**own | fields)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
