"""Reads keys and certificates, for servers and their clients. No error here quotes a key."""

import json
import os
import re
import ssl
from dataclasses import dataclass, replace
from pathlib import Path

from instep_core.errors import ConfigError

MAX_KEYS = 1024
MAX_KEY_CHARACTERS = 1024
_MAX_FILE_BYTES = 2 * 2**20

_KEY = re.compile(rf"[!-~]{{1,{MAX_KEY_CHARACTERS}}}")
# Hidden files, and editors' backups, in which a key that was withdrawn would live on.
_IGNORED_FILE = re.compile(r"\..*|.*~|#.*#")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


@dataclass(frozen=True, slots=True, repr=False)
class KeyLine:
    """A line of a key file: its keys, and the words after them."""

    where: str
    keys: list[str]
    options: list[str]
    file_name: str
    """Set if the file is in a folder, and holds one key."""
    may_be_cut: bool
    """Whether it has no newline, in a file that may be written in place."""


def check_not_empty(flag: str, value: str | None) -> None:
    """An empty flag or variable must not leave a server open."""
    variable = "INSTEP_" + flag.upper().replace("-", "_")
    if not value and (value is not None or variable in os.environ):
        raise ConfigError(f"--{flag} ({variable}) is set but empty. Fill it in, or unset it.")


def key_lines(source: str, path: str) -> list[KeyLine]:
    """At least one, from a file or from each file of a folder."""
    found, root = [], Path(path).expanduser()
    for file in _files_in(source, root):
        lines, own = _read_text(source, file).splitlines(keepends=True), []
        for number, line in enumerate(lines, 1):
            if not line.replace(",", "").strip() or line.lstrip().startswith("#"):
                continue
            where = f"Line {number} of {source} {os.fspath(file)!r}"
            # Spaces may stand around the commas between keys.
            keys, *options = ",".join(part.strip() for part in line.split(",")).split()
            # Kubernetes swaps a link to whole files, and their entries seldom end in a newline.
            may_be_cut = not (line.endswith(("\n", "\r")) or file.is_symlink())
            own.append(KeyLine(where, split_keys(where, keys), options, "", may_be_cut))
        if file != root and sum(len(line.keys) for line in own) == 1:
            own = [replace(own[0], file_name=file.name)]
        found += own
    if not found:
        raise ConfigError(f"{source} {path!r} holds no key; expected at least one.")
    return found


def split_keys(source: str, text: str) -> list[str]:
    """At least one. Commas and line ends part them."""
    pieces = (piece.strip() for piece in re.split(r"[,\r\n]", text.removeprefix("\ufeff")))
    keys = [piece for piece in pieces if piece]
    if not keys:
        raise ConfigError(f"{source} holds no key; expected at least one.")
    for number, key in enumerate(keys, 1):
        if not _KEY.fullmatch(key):
            raise ConfigError(
                f"Key {number} of {source} cannot be sent in a header; expected up to "
                f"{MAX_KEY_CHARACTERS} ASCII characters without spaces. Put each key on a line "
                "of its own, or part them with commas."
            )
    return keys


def client_key(source: str, text: str) -> str:
    """A client may share its variable with a server, which can list many keys."""
    return split_keys(source, text)[0]


def authorization(source: str, text: str) -> str:
    return f"Bearer {client_key(source, text)}"


def read_certificates(source: str, path: str | os.PathLike[str]) -> str:
    """As clean PEM text."""
    chain = "\n".join(_CERTIFICATE.findall(read_small_file(source, path))) + "\n"
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=chain)
    except (ssl.SSLError, TypeError):
        raise ConfigError(
            f"{source} {os.fspath(path)!r} holds no certificate, or a damaged one; expected PEM "
            "text that starts with '-----BEGIN CERTIFICATE-----'."
        ) from None
    return chain


def read_small_file(source: str, path: str | os.PathLike[str]) -> str:
    """Text with any line ends, in UTF-8 or in the UTF-16 that PowerShell writes."""
    return "\n".join(_read_text(source, path).splitlines())


def _read_text(source: str, path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _unreadable(source, error) from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{source} {os.fspath(path)!r} has more than {_MAX_FILE_BYTES} bytes.")
    return data.decode(json.detect_encoding(data), "replace")


def _files_in(source: str, path: Path) -> list[Path]:
    """A mounted Secret is a folder with a file for each entry, and hidden ones of its own."""
    try:
        if not path.is_dir():
            return [path]
        return sorted(
            p for p in path.iterdir() if p.is_file() and not _IGNORED_FILE.fullmatch(p.name)
        )
    except OSError as error:
        raise _unreadable(source, error) from None


def _unreadable(source: str, error: OSError) -> ConfigError:
    # Without the path, since people give the key itself where its file is wanted.
    return ConfigError(f"Cannot read {source}: {error.strerror}. Expected the path of a file.")
