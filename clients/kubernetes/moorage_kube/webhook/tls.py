"""The webhook's TLS settings. The files are read for each new connection, so that they can change without a restart."""

from __future__ import annotations

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

from moorage import InvalidArgument

_log = logging.getLogger("moorage.webhook")


@dataclass
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path | None = None

    def server_context(self) -> ssl.SSLContext:
        """Raises InvalidArgument if the files cannot be used."""
        self._contents, self._current = self._read(), self._load()
        # OpenSSL calls this in every handshake, also if the client names no server.
        self._current.sni_callback = self._use_newest
        return self._current

    def _use_newest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if (contents := self._read()) != self._contents:
            self._contents = contents
            try:
                self._current = self._load()
                _log.info("using the new certificate in %s", self.cert)
            except InvalidArgument as error:
                _log.error("%s; the last good certificate stays in use", error)
        connection.context = self._current

    def _read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in (self.cert, self.key, self.client_ca) if path]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except OSError:
            problem = "are not a certificate and its unencrypted key, in PEM"
            raise InvalidArgument(f"{str(self.cert)!r} and {str(self.key)!r} {problem}") from None
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_ca)
            except OSError:
                raise InvalidArgument(f"{str(self.client_ca)!r} holds no certificate of an authority, in PEM") from None
        return context
