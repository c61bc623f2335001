"""Reads keys and certificates, for servers and their clients. No error here quotes a key."""

import json
import os
import re
import ssl
from pathlib import Path

from instep_core.errors import ConfigError

MAX_KEYS = 1024
MAX_KEY_CHARACTERS = 1024
_MAX_FILE_BYTES = 2 * 2**20

_KEY = re.compile(rf"[!-~]{{1,{MAX_KEY_CHARACTERS}}}")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----")


def read_keys(flag: str, text: str | None, path: str | None) -> list[str]:
    """The keys of `--FLAG` and `--FLAG-file`. An empty one must not leave a server open."""
    keys: list[str] = []
    for name, value in ((flag, text), (f"{flag}-file", path)):
        variable = "INSTEP_" + name.upper().replace("-", "_")
        if not value and (value is not None or variable in os.environ):
            raise ConfigError(f"--{name} ({variable}) is set but empty. Fill it in, or unset it.")
    if text:
        keys += split_keys(f"--{flag}", text)
    if path:
        source = f"--{flag}-file"
        files = _files_in(source, Path(path).expanduser())
        lines = (line for file in files for line in read_small_file(source, file).splitlines())
        kept = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
        keys += split_keys(f"{source} {path!r}", kept)
    if len(keys) > MAX_KEYS:
        raise ConfigError(f"--{flag} has {len(keys)} keys; the limit is {MAX_KEYS}.")
    return list(dict.fromkeys(keys))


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
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _unreadable(source, error) from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{source} {os.fspath(path)!r} has more than {_MAX_FILE_BYTES} bytes.")
    return "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines())


def _files_in(source: str, path: Path) -> list[Path]:
    """A mounted Secret is a folder with a file for each entry, and hidden ones of its own."""
    try:
        if not path.is_dir():
            return [path]
        return sorted(p for p in path.iterdir() if p.is_file() and not p.name.startswith("."))
    except OSError as error:
        raise _unreadable(source, error) from None


def _unreadable(source: str, error: OSError) -> ConfigError:
    # Without the path, since people give the key itself where its file is wanted.
    return ConfigError(f"Cannot read {source}: {error.strerror}. Expected the path of a file.")
