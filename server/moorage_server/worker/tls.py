"""A worker's certificate, read again for each new connection so that it can be renewed without a restart."""

from __future__ import annotations

import logging
import ssl
from pathlib import Path

import grpc

from moorage_server.worker.options import CannotStart, WorkerOptions, read_file

_log = logging.getLogger(__name__)


def credentials_for(options: WorkerOptions) -> grpc.ServerCredentials | None:
    if not (options.tls_cert or options.tls_key or options.tls_client_ca):
        return None
    if not (options.tls_cert and options.tls_key):
        raise CannotStart("TLS needs the worker's certificate and its key; give both --tls-cert and --tls-key")
    files = _Files(options.tls_cert, options.tls_key, options.tls_client_ca)
    mutual = options.tls_client_ca is not None
    return grpc.dynamic_ssl_server_credentials(files.first, files.renewed, mutual)  # type: ignore[arg-type]


class _Files:
    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._contents: tuple[bytes, bytes, bytes | None] | None = None
        self._problem = ""
        self.first = self._configuration(self._read())

    def renewed(self) -> grpc.ServerCertificateConfiguration | None:
        """None keeps the one in use."""
        try:
            contents = self._read()
            return None if contents == self._contents else self._configuration(contents)
        except CannotStart as error:
            if str(error) != self._problem:
                self._problem = str(error)
                _log.error("%s; the last good certificate stays in use", error)
            return None

    def _read(self) -> tuple[bytes, bytes, bytes | None]:
        authorities = read_file(self._client_ca, "the client authorities") if self._client_ca else None
        return read_file(self._cert, "the certificate"), read_file(self._key, "the key"), authorities

    def _configuration(self, contents: tuple[bytes, bytes, bytes | None]) -> grpc.ServerCertificateConfiguration:
        self._check()
        cert, key, authorities = self._contents = contents
        self._problem = ""
        return grpc.ssl_server_certificate_configuration([(key, cert)], authorities)

    def _check(self) -> None:
        """gRPC would take bad files, and then fail every handshake."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._cert, self._key, password="")
        except OSError:
            raise CannotStart(
                f"{str(self._cert)!r} and {str(self._key)!r} are not a certificate and its unencrypted key, in PEM"
            ) from None
        try:
            if self._client_ca:
                context.load_verify_locations(self._client_ca)
        except OSError:
            raise CannotStart(f"{str(self._client_ca)!r} holds no certificate of an authority, in PEM") from None
