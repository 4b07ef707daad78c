"""Who a caller is, and what it may do in which cluster."""

from __future__ import annotations

import hashlib
import hmac
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import grpc
import msgspec
import ryaml

from moorage_server.worker.options import CannotStart, read_file

_log = logging.getLogger(__name__)
EVERY_CLUSTER = "*"
_CREDENTIALS = ("token", "token_sha256", "certificate")
_TOKEN = re.compile(r"[!-~]{16,4096}")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_INDEX_BYTES = 12


class Role(IntEnum):
    """Each includes those before it."""

    READ = 1
    RESERVE = 2
    ADMIN = 3


_ROLES = {"none": 0, **{role.name.lower(): role for role in Role}}


class Unauthenticated(Exception):
    pass


class Denied(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    roles: Mapping[str, int]

    def may(self, role: Role, cluster: str) -> bool:
        return self.roles.get(cluster, self.roles.get(EVERY_CLUSTER, 0)) >= role


ANYONE = Caller("anyone", {EVERY_CLUSTER: Role.ADMIN})
"""The caller of a worker that has no access file."""


class Callers:
    """One reading of an access file. Errors give only positions, since any word in the file may be a secret."""

    def __init__(self, text: bytes) -> None:
        self._by_token: dict[bytes, tuple[bytes, Caller]] = {}
        self._by_certificate: dict[bytes, Caller] = {}
        document = _parse(text)
        if not isinstance(document, dict) or set(document) != {"callers"} or not isinstance(document["callers"], list):
            raise ValueError("it must hold one key, callers, whose value is a list")
        for index, entry in enumerate(document["callers"]):
            try:
                self._add(entry)
            except ValueError as error:
                raise ValueError(f"callers[{index}]: {error}") from None

    def identify(self, context: grpc.ServicerContext) -> Caller:
        """A token, if one is sent, wins over a certificate."""
        for key, value in context.invocation_metadata():
            if key == "authorization":
                return self._bearer(str(value))
        return self._holder(context.peer_identities() or ())

    def _bearer(self, header: str) -> Caller:
        scheme, _, token = header.partition(" ")
        digest = hashlib.sha256(token.strip().encode(errors="replace")).digest()
        # The look-up's timing can tell only of a hash's first bytes, which lead to no token.
        found = self._by_token.get(digest[:_INDEX_BYTES])
        if found and hmac.compare_digest(found[0], digest) and scheme.lower() == "bearer":
            return found[1]
        raise Unauthenticated(
            "the token is not known; send 'authorization: Bearer TOKEN' with one from the access file"
        )

    def _holder(self, names: Iterable[bytes]) -> Caller:
        for name in names:
            if caller := self._by_certificate.get(name):
                return caller
        raise Unauthenticated("send 'authorization: Bearer TOKEN', or a client certificate that the access file names")

    def _add(self, entry: Any) -> None:
        given = [key for key in _CREDENTIALS if key in entry] if isinstance(entry, dict) else []
        if len(given) != 1 or set(entry) != {"name", "roles", *given}:
            raise ValueError(f"give name, roles and one of {', '.join(_CREDENTIALS)}, and nothing else")
        caller, credential = Caller(_text(entry, "name"), _roles(entry["roles"])), _text(entry, given[0])
        if given == ["certificate"]:
            known = self._by_certificate.setdefault(credential.encode(), caller)
        else:
            digest = _digest(credential, hashed=given == ["token_sha256"])
            _, known = self._by_token.setdefault(digest[:_INDEX_BYTES], (digest, caller))
        if known is not caller:
            raise ValueError(f"an earlier caller has the same {given[0]}; give each its own")


class AccessFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_file(path, "the access file")
        self._problem = ""
        self.callers = self._callers_in(self._text)

    def reload(self) -> None:
        """A file that is missing or wrong, as while it is being written, leaves the last good one in force."""
        try:
            if (text := read_file(self._path, "the access file")) != self._text:
                self.callers, self._text = self._callers_in(text), text
                _log.info("read the access file again")
            self._problem = ""
        except CannotStart as error:
            if str(error) != self._problem:
                self._problem = str(error)
                _log.error("%s; the last good one stays in force", error)

    def _callers_in(self, text: bytes) -> Callers:
        try:
            return Callers(text)
        except ValueError as error:
            raise CannotStart(f"the access file {str(self._path)!r} is wrong: {error}") from None


def _parse(text: bytes) -> Any:
    try:
        return ryaml.loads(text.decode("utf-8-sig"))
    except Exception as error:
        try:
            # YAML forbids the tabs that JSON may be indented with.
            return msgspec.json.decode(text)
        except ValueError:
            place = re.search(r"line \d+", str(error))
            raise ValueError(f"it is not YAML or JSON{f' at {place[0]}' if place else ''}") from None


def _text(entry: dict[str, Any], key: str) -> str:
    value = entry[key]
    if not isinstance(value, str) or not value:
        raise ValueError(f"{key} is empty, or is not text; write it in quotes")
    return value


def _roles(given: Any) -> dict[str, int]:
    if not isinstance(given, dict) or not all(
        isinstance(cluster, str) and cluster and isinstance(role, str) and role in _ROLES
        for cluster, role in given.items()
    ):
        raise ValueError(f'roles must map the names of clusters, or "*", to one of {", ".join(_ROLES)}')
    return {cluster: _ROLES[role] for cluster, role in given.items()}


def _digest(credential: str, hashed: bool) -> bytes:
    if not hashed:
        if not _TOKEN.fullmatch(credential):
            raise ValueError("token must be 16 to 4,096 ASCII characters with no space; try `openssl rand -hex 32`")
        return hashlib.sha256(credential.encode()).digest()
    if not _SHA256.fullmatch(credential):
        raise ValueError('token_sha256 must be 64 hexadecimal digits; use `printf %s "$TOKEN" | sha256sum`')
    if bytes.fromhex(credential) == hashlib.sha256().digest():
        raise ValueError("token_sha256 is the hash of an empty token; hash the token itself")
    return bytes.fromhex(credential)
