"""A throw-away certificate authority."""

from pathlib import Path

import trustme


class Certificates:
    """Paths of PEM files in `folder`: the authority, a server certificate for loopback, and a client certificate."""

    def __init__(self, folder, client_name="client"):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._authority = trustme.CA()
        self.ca = self._write("ca.pem", self._authority.cert_pem)
        self.server_cert, self.server_key = self.issue("localhost", "127.0.0.1")
        self.client_cert, self.client_key = self.issue(client_name)

    def issue(self, name, *other_names):
        """The paths of a new certificate and of its key."""
        leaf = self._authority.issue_cert(name, *other_names, common_name=name)
        return self._write(f"{name}.pem", leaf.cert_chain_pems[0]), self._write(f"{name}.key", leaf.private_key_pem)

    def _write(self, name, blob):
        path = str(self._folder / name)
        blob.write_to_path(path)
        return path
