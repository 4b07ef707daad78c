"""Authentication and authorization of gRPC callers.

The access file (`moorage serve --access-file`) lists the callers. Each has a name, one credential (a bearer token, a
token's SHA-256 hash, or a name in a client certificate) and a role in each cluster, and may be limited to
namespaces. The middleware identifies the caller of every call here. The server reloads the file while it runs.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import ryaml

from moorage_server.manifests.names import DNS_LABEL
from moorage_server.rpc.startup import CannotStart, read_file
from moorage_server.rpc.transport.call import Call

_log = logging.getLogger(__name__)
EVERY_CLUSTER = "*"
_CREDENTIALS = ("token", "token_sha256", "certificate")
_TOKEN = re.compile(r"[!-~]{16,4096}")
"""16 to 4,096 printable ASCII characters, with no space."""
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_INDEX_BYTES = 12
"""Tokens are looked up by this many leading bytes of their hash."""


class AccessRole(IntEnum):
    """What a caller may do in a cluster. Each role includes the ones before it."""

    READ = 1
    RESERVE = 2
    ADMIN = 3


_ROLES = {"none": 0, **{role.name.lower(): role for role in AccessRole}}


class UnknownCaller(Exception):
    """The call has no credential that the access file lists."""


class AccessDenied(Exception):
    """The caller is known, but lacks the role that the method needs, or goes outside its namespaces."""


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    roles: Mapping[str, int]
    """By cluster name. 0 means no access. `EVERY_CLUSTER` applies to the clusters that are not named."""
    namespaces: frozenset[str] | None = None
    """None means no limit."""

    def may_use(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces

    def has_role(self, role: AccessRole, cluster: str) -> bool:
        return self.roles.get(cluster, self.roles.get(EVERY_CLUSTER, 0)) >= role


ANYONE = Caller("anyone", {EVERY_CLUSTER: AccessRole.ADMIN})
"""When a server has no access file, every call is made as this caller."""


class Callers:
    """The callers in one version of the access file.

    A bad file raises ValueError. The message gives only a position, because any word in the file may be a secret.
    """

    def __init__(self, data: bytes) -> None:
        self._by_token: dict[bytes, tuple[bytes, Caller]] = {}
        self._by_certificate: dict[bytes, Caller] = {}
        document = _parse(data)
        if not isinstance(document, dict) or set(document) != {"callers"} or not isinstance(document["callers"], list):
            raise ValueError("it must hold one key, callers, whose value is a list")
        for index, entry in enumerate(document["callers"]):
            try:
                self._add(entry)
            except ValueError as error:
                raise ValueError(f"callers[{index}]: {error}") from None

    def identify(self, call: Call) -> Caller:
        """Returns the caller, or raises UnknownCaller. If a token is sent, the client certificate is ignored."""
        for key, value in call.metadata:
            if key == "authorization":
                return self._caller_with_token(str(value))
        return self._caller_with_certificate(call.peer_identities)

    def _caller_with_token(self, header: str) -> Caller:
        scheme, _, token = header.partition(" ")
        digest = hashlib.sha256(token.strip().encode(errors="replace")).digest()
        # The dictionary lookup does not take constant time, but it can reveal only the first bytes of a hash, which
        # do not help to find a token. The whole hash is compared in constant time.
        if found := self._by_token.get(digest[:_INDEX_BYTES]):
            known_digest, caller = found
            if hmac.compare_digest(known_digest, digest) and scheme.lower() == "bearer":
                return caller
        raise UnknownCaller("the token is not known; send 'authorization: Bearer TOKEN' with one from the access file")

    def _caller_with_certificate(self, names: Iterable[bytes]) -> Caller:
        for name in names:
            if caller := self._by_certificate.get(name):
                return caller
        raise UnknownCaller("send 'authorization: Bearer TOKEN', or a client certificate that the access file names")

    def _add(self, entry: Any) -> None:
        given = [key for key in _CREDENTIALS if key in entry] if isinstance(entry, dict) else []
        if len(given) != 1 or set(entry) - {"namespaces"} != {"name", "roles", *given}:
            raise ValueError(f"give name, roles and one of {', '.join(_CREDENTIALS)}, and nothing else but namespaces")
        (credential_key,) = given
        name, roles = _text_field(entry, "name"), _read_roles(entry["roles"])
        caller = Caller(name, roles, _read_namespaces(entry["namespaces"], roles) if "namespaces" in entry else None)
        credential = _text_field(entry, credential_key)
        if credential_key == "certificate":
            known = self._by_certificate.setdefault(credential.encode(), caller)
        else:
            digest = _token_digest(credential, hashed=credential_key == "token_sha256")
            _, known = self._by_token.setdefault(digest[:_INDEX_BYTES], (digest, caller))
        if known is not caller:
            raise ValueError(f"an earlier caller has the same {credential_key}; give each its own")


class AccessFile:
    """The access file on disk, and the callers in its last valid version. Raises CannotStart if it starts out bad."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._data = read_file(path, "the access file")
        self._logged_error = ""
        self.callers = self._callers_in(self._data)

    def reload(self) -> None:
        """Picks up changes. If the file is missing or invalid, as while it is being written, the callers stay."""
        try:
            if (data := read_file(self._path, "the access file")) != self._data:
                self.callers, self._data = self._callers_in(data), data
                _log.info("read the access file again")
            self._logged_error = ""
        except CannotStart as error:
            if str(error) != self._logged_error:
                self._logged_error = str(error)
                _log.error("%s; the last good one stays in force", error)

    def _callers_in(self, data: bytes) -> Callers:
        try:
            return Callers(data)
        except ValueError as error:
            raise CannotStart(f"the access file {str(self._path)!r} is wrong: {error}") from None


def _parse(data: bytes) -> Any:
    try:
        text = data.decode(json.detect_encoding(data))
        # YAML parsers reject some valid JSON, such as a leading tab or an escaped surrogate pair.
        with suppress(json.JSONDecodeError):
            return json.loads(text)
        return ryaml.loads(text)
    except Exception as error:
        raise ValueError(f"it is not YAML or JSON{_error_location(error)}") from None


def _error_location(error: Exception) -> str:
    """Returns " at line N", or "". The parser gives the line only in its message, which may also quote a secret."""
    found = re.search(r"line \d+", str(error))
    return f" at {found[0]}" if found else ""


def _text_field(entry: dict[str, Any], key: str) -> str:
    value = entry[key]
    if not isinstance(value, str) or not value:
        raise ValueError(f"{key} is empty, or is not text; write it in quotes")
    return value


def _read_roles(given: Any) -> dict[str, int]:
    if not isinstance(given, dict) or not all(
        isinstance(cluster, str) and cluster and isinstance(role, str) and role in _ROLES
        for cluster, role in given.items()
    ):
        raise ValueError(f'roles must map the names of clusters, or "*", to one of {", ".join(_ROLES)}')
    return {cluster: _ROLES[role] for cluster, role in given.items()}


def _read_namespaces(given: Any, roles: Mapping[str, int]) -> frozenset[str]:
    if not (isinstance(given, list) and given and all(isinstance(n, str) and DNS_LABEL.matches(n) for n in given)):
        raise ValueError("namespaces must be a list of one or more names, such as [team-a]; leave it out for no limit")
    if AccessRole.ADMIN in roles.values():
        raise ValueError("the admin role cannot be limited to namespaces, since it can change quotas; use reserve")
    return frozenset(given)


def _token_digest(credential: str, hashed: bool) -> bytes:
    if not hashed:
        if not _TOKEN.fullmatch(credential):
            raise ValueError("token must be 16 to 4,096 ASCII characters with no space; try `openssl rand -hex 32`")
        return hashlib.sha256(credential.encode()).digest()
    if not _SHA256.fullmatch(credential):
        raise ValueError('token_sha256 must be 64 hexadecimal digits; use `printf %s "$TOKEN" | sha256sum`')
    if bytes.fromhex(credential) == hashlib.sha256().digest():
        raise ValueError("token_sha256 is the hash of an empty token; hash the token itself")
    return bytes.fromhex(credential)
