import asyncio
import shutil
import ssl

import pytest

from moorage import InvalidArgument
from moorage_kube.webhook.tls import TlsFiles
from tests.support.servers import HOST, Certificates


@pytest.fixture
def old(tmp_path):
    return Certificates(tmp_path / "old")


def greeting(server_context, authority, *client_files):
    """What a client that trusts only `authority` reads. None if the handshake fails."""

    async def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    async def connect():
        context = ssl.create_default_context(cafile=authority.ca)
        if client_files:
            context.load_cert_chain(*client_files)
        async with await asyncio.start_server(greet, HOST, 0, ssl=server_context) as server:
            try:
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=context)
                try:
                    return await reader.read() or None
                finally:
                    writer.close()
            except OSError:
                return None

    return asyncio.run(connect())


def test_a_new_certificate_is_used_once_its_key_has_come_too(old, tmp_path):
    new, cert, key = Certificates(tmp_path / "new"), tmp_path / "tls.crt", tmp_path / "tls.key"
    shutil.copy(old.server_cert, cert)
    shutil.copy(old.server_key, key)
    context = TlsFiles(cert, key).server_context()
    shutil.copy(new.server_cert, cert)
    assert (greeting(context, old), greeting(context, new)) == (b"hello", None)
    key.unlink()
    assert greeting(context, old) == b"hello"
    shutil.copy(new.server_key, key)
    assert (greeting(context, old), greeting(context, new)) == (None, b"hello")


def test_a_client_certificate_can_be_required(old, tmp_path):
    files = (tmp_path / path for path in (old.server_cert, old.server_key, old.ca))
    context = TlsFiles(*files).server_context()
    assert (greeting(context, old), greeting(context, old, old.client_cert, old.client_key)) == (None, b"hello")


def test_a_key_that_is_not_the_certificates_is_refused_at_the_start(old, tmp_path):
    with pytest.raises(InvalidArgument, match="not a certificate and its unencrypted key"):
        TlsFiles(tmp_path / old.server_cert, tmp_path / old.client_key).server_context()
