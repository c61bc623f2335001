"""A router's certificate and private key, checked before either frontend listens."""

import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from instep_core.errors import ConfigError
from instep_core.keys import read_certificates, read_small_file


@dataclass(frozen=True, slots=True)
class TlsFiles:
    cert: str
    key: str

    @classmethod
    def at(cls, cert: str, key: str) -> Self:
        """A router may have another working directory."""
        return cls(*(str(Path(path).expanduser().absolute()) for path in (cert, key)))

    def load(self) -> "TlsIdentity":
        chain = read_certificates("--tls-cert", self.cert)
        key = read_small_file("--tls-key", self.key)
        if "PRIVATE KEY-----" not in key:
            raise ConfigError(
                f"--tls-key {self.key!r} holds no private key; expected PEM text with a line "
                "such as '-----BEGIN PRIVATE KEY-----'."
            )
        return TlsIdentity(chain.encode(), key.encode(), self._context(chain, key))

    def _context(self, chain: str, key: str) -> ssl.SSLContext:
        def refuse_password() -> NoReturn:
            raise ConfigError(
                f"--tls-key {self.key!r} is encrypted. Remove its password with `openssl pkey`."
            )

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # OpenSSL reads only files, and not every kind that `read_small_file` does.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as both:
            both.write(f"{chain}\n{key}\n")
            both.flush()
            try:
                context.load_cert_chain(both.name, password=refuse_password)
            except ssl.SSLError as error:
                raise ConfigError(
                    f"--tls-key {self.key!r} is damaged, too weak, or not the key of the first "
                    f"certificate in --tls-cert {self.cert!r} ({error.reason or 'bad PEM'}). "
                    "Give a matching pair, with the server's own certificate first."
                ) from None
        return context


@dataclass(frozen=True, slots=True)
class TlsIdentity:
    chain: bytes
    key: bytes = field(repr=False)
    context: ssl.SSLContext
