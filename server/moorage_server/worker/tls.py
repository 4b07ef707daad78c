"""The TLS credentials of a worker, a Moorage server process.

The files are read again for each new connection, so that a certificate can be replaced without a restart.
"""

from __future__ import annotations

import logging
import ssl
from pathlib import Path

import grpc

from moorage_server.worker.options import CannotStart, WorkerOptions, read_file

_log = logging.getLogger(__name__)
_PemContents = tuple[bytes, bytes, bytes | None]
"""The certificate chain, its key, and the authorities that sign client certificates."""


def credentials_for(options: WorkerOptions) -> grpc.ServerCredentials | None:
    """Returns None if TLS is off. Raises CannotStart if the files cannot be used."""
    if not (options.tls_cert or options.tls_key or options.tls_client_ca):
        return None
    if not (options.tls_cert and options.tls_key):
        raise CannotStart("TLS needs the worker's certificate and its key; give both --tls-cert and --tls-key")
    files = _CertificateFiles(options.tls_cert, options.tls_key, options.tls_client_ca)
    mutual = options.tls_client_ca is not None
    return grpc.dynamic_ssl_server_credentials(files.initial, files.reload, mutual)  # type: ignore[arg-type]


class _CertificateFiles:
    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._contents: _PemContents | None = None
        self._logged_error = ""
        self.initial = self._configuration(self._read())

    def reload(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this for each connection. Returns None, to keep the certificate, if unchanged or invalid."""
        try:
            contents = self._read()
            return None if contents == self._contents else self._configuration(contents)
        except CannotStart as error:
            if str(error) != self._logged_error:
                self._logged_error = str(error)
                _log.error("%s; the last good certificate stays in use", error)
            return None

    def _read(self) -> _PemContents:
        authorities = read_file(self._client_ca, "the client authorities") if self._client_ca else None
        return read_file(self._cert, "the certificate"), read_file(self._key, "the key"), authorities

    def _configuration(self, contents: _PemContents) -> grpc.ServerCertificateConfiguration:
        self._validate()
        cert, key, authorities = self._contents = contents
        self._logged_error = ""
        return grpc.ssl_server_certificate_configuration([(key, cert)], authorities)

    def _validate(self) -> None:
        """Loads the files with Python's ssl module, because gRPC accepts bad files and then fails every handshake."""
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
