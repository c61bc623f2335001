"""Reads a server's keys with their terms, and follows changes. No error here quotes a key."""

import asyncio
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from instep_core.errors import ConfigError
from instep_core.keys import MAX_KEYS, KeyLine, key_lines
from instep_router.access.keyring import Keys, Terms, key_digest

POLL_SECONDS = 1.0
UNNAMED, OTHER = "unnamed", "other"
"""Labels in the metrics, which no key may have as its name."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}")
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "weight": (float, 0.01, 1000),
    "requests_per_minute": (int, 1, 10**12),
    "tokens_per_minute": (int, 1, 10**12),
    "min_priority": (int, -100, 100),
}

_OPTION = re.compile(rf"(name|{'|'.join(_NUMBERS)})=.", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Entry:
    """One key, as one line or flag gives it."""

    digest: bytes = field(repr=False)
    admin: bool
    where: str
    options: tuple[tuple[str, Any], ...] = ()
    file_name: str = ""
    """Of the file in a folder that holds only this key."""
    may_be_cut: bool = False


@dataclass(frozen=True, slots=True)
class KeySources:
    """Where a server's keys come from. It holds no secret."""

    fixed: tuple[Entry, ...] = ()
    """From flags, variables and pipes, which are read once."""
    files: tuple[tuple[str, bool], ...] = ()
    """Each path, and whether it has administration keys."""

    def read(self) -> list[Entry]:
        return [*self.fixed, *(each for file in self.files for each in read_entries(*file))]


def read_entries(path: str, admin: bool) -> list[Entry]:
    lines = key_lines("--admin-key-file" if admin else "--api-key-file", path)
    return [entry for line in lines for entry in _entries_of(line, admin)]


def resolve(entries: Sequence[Entry]) -> Keys:
    """An option may stand on any line of its key, or of its name."""
    by_key: defaultdict[bytes, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_key[entry.digest].append(entry)
    names = {digest: _merged(own).get("name") or own[0].file_name for digest, own in by_key.items()}
    by_tenant: defaultdict[str | bytes, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_tenant[names[entry.digest] or entry.digest].append(entry)
    terms = {tenant: Terms(**_merged(own)) for tenant, own in by_tenant.items()}
    api, admin = (
        {
            digest: replace(terms[name or digest], name=name)
            for digest, name in names.items()
            if any(entry.admin == kind for entry in by_key[digest])
        }
        for kind in (False, True)
    )
    if api.keys() & admin.keys():
        raise ConfigError(
            "An administration key is also an API key, so every holder of it could drain the "
            "cluster. Give --admin-key a key of its own."
        )
    for flag, keys in (("api-key", api), ("admin-key", admin)):
        if len(keys) > MAX_KEYS:
            raise ConfigError(f"--{flag} has {len(keys)} keys; the limit is {MAX_KEYS}.")
    return Keys(api, admin)


class KeyWatcher:
    """Reads the files again and again, which also works on network disks and through symlinks.

    A file without keys is an error, so no change can open a server or end a kind of key.
    """

    def __init__(self, sources: KeySources, keys: Keys) -> None:
        self._sources, self._keys = sources, keys
        self._last_read: Keys | str = keys
        self._reported = ""

    async def changes(self) -> AsyncIterator[Keys]:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._sources.files and (keys := await asyncio.to_thread(self.poll)):
                yield keys

    def poll(self) -> Keys | None:
        """New keys, once two reads in a row agree, since one may see a write that is under way."""
        before, self._last_read = self._last_read, (found := self._read())
        if found != before:
            return None
        if isinstance(found, str):
            if found != self._reported:
                logger.error("The keys stay as they were. %s", found)
            self._reported = found
            return None
        self._reported = ""
        if found == self._keys:
            return None
        self._keys = found
        logger.info("Reloaded %d API and %d administration keys.", len(found.api), len(found.admin))
        return found

    def _read(self) -> Keys | str:
        try:
            entries = self._sources.read()
            keys = resolve(entries)
        except ConfigError as error:
            return str(error)
        for entry in entries:
            old, new = (each.admin if entry.admin else each.api for each in (self._keys, keys))
            # The start of a key could be guessed, and the start of a line may lack its limits.
            if entry.may_be_cut and old.get(entry.digest) != new[entry.digest]:
                return f"{entry.where} may be half-written. End it with a newline."
        return keys


def digest_of(key: str, where: str) -> bytes:
    """Refuses `weight=3` and its like, which anyone could guess."""
    if _OPTION.match(key):
        raise ConfigError(
            f"{where} has a word such as name= or weight= where a key is expected. Such words "
            "follow their key in a key file, after a space and no comma."
        )
    return key_digest(key.encode())


def can_reread(path: str) -> bool:
    """A pipe can be read only once."""
    whole = os.path.expanduser(path)  # noqa: PTH111
    return os.path.isfile(whole) or os.path.isdir(whole)  # noqa: PTH112, PTH113


def _entries_of(line: KeyLine, admin: bool) -> Iterator[Entry]:
    options = tuple(_option(word, line) for word in line.options)
    name = line.file_name if _is_name(line.file_name, line) else ""
    for key in line.keys:
        yield Entry(digest_of(key, line.where), admin, line.where, options, name, line.may_be_cut)


def _option(word: str, line: KeyLine) -> tuple[str, Any]:
    option, _, text = word.partition("=")
    if option == "name":
        if not _is_name(text, line):
            raise ConfigError(
                f"{line.where} has a bad name; expected up to 63 letters, digits and ._@- that "
                f"are not the key, {UNNAMED!r} or {OTHER!r}."
            )
        return option, text
    if option not in _NUMBERS:
        raise ConfigError(
            f"{line.where} has an unknown word after its key; expected name=, "
            f"{'=, '.join(_NUMBERS)}=. A key has no spaces, and a comment has a line of its own."
        )
    kind, least, most = _NUMBERS[option]
    try:
        value = kind(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        number = "a number" if kind is float else "a whole number"
        raise ConfigError(
            f"{line.where} has a bad {option}; expected {number} from {least:,} to {most:,}."
        )
    return option, value


def _is_name(text: str, line: KeyLine) -> bool:
    """A name is public, so it must not give its key away."""
    secret = any(text == key or (len(key) >= 8 and key in text) for key in line.keys)
    return bool(_NAME.fullmatch(text)) and text not in (UNNAMED, OTHER) and not secret


def _merged(entries: Iterable[Entry]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for entry in entries:
        for option, value in entry.options:
            if options.setdefault(option, value) != value:
                raise ConfigError(
                    f"{entry.where} gives another {option} than its key or name already has. "
                    "Give it once."
                )
    return options
