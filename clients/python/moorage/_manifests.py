"""Turns Kubernetes manifests, in any form that a caller may pass, into JSON or YAML texts to send.

Text is not parsed here. The server parses and validates it, so that all clients get the same result.
"""

from __future__ import annotations

import datetime
import decimal
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from google.protobuf import json_format

from moorage._errors import InvalidArgument
from moorage._kubernetes_objects import fields_of, manifests_of
from moorage.v1.common_pb2 import Manifest


class _KubernetesObject(Protocol):
    def to_dict(self) -> Any: ...


_OneManifest: TypeAlias = Mapping[str, Any] | str | bytes | os.PathLike[str] | Manifest | _KubernetesObject
Manifests: TypeAlias = _OneManifest | Iterable[_OneManifest]
"""A dict, JSON or YAML as text or bytes, the Path of a file or folder, a Manifest message, an object of the official
Kubernetes client, or any number of these."""

_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")


class ManifestText(str):
    """JSON or YAML text, with the name of the file that it came from (or ""), so that an error can name the file."""

    name: str

    def __new__(cls, text: str, name: str = "") -> ManifestText:
        source = super().__new__(cls, text)
        source.name = name
        return source


def read_manifests(manifests: Manifests) -> list[ManifestText]:
    """One text for each dict, string, file or message. Folders are read recursively."""
    return list(_texts_of(manifests))


def decode(data: bytes, name: str = "") -> ManifestText:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `name` is the file's name."""
    try:
        return ManifestText(data.decode(json.detect_encoding(data)), name)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"line {line:,} is not valid {error.encoding.upper()}; save it as UTF-8"
        raise InvalidArgument(f"{name or 'manifests'}: {problem}") from error


def to_message(source: ManifestText) -> Manifest:
    try:
        return Manifest(text=source)
    except ValueError as error:
        raise InvalidArgument(f"{source.name or 'manifests'}: the text is not valid Unicode") from error


def _texts_of(given: object) -> Iterator[ManifestText]:
    if isinstance(given, ManifestText):
        yield given
    elif isinstance(given, str):
        # A string such as "pods.yaml" cannot be a manifest, so the caller must have meant a file.
        if given.endswith(_SUFFIXES) and "\n" not in given and ": " not in given:
            raise InvalidArgument(f"manifests: {given!r} is taken as text, not as a file's name; pass a pathlib.Path")
        yield ManifestText(given.removeprefix("\ufeff"))
    elif isinstance(given, Mapping):
        yield ManifestText(_to_json(given))
    elif isinstance(given, bytes | bytearray):
        yield decode(bytes(given))
    elif isinstance(given, os.PathLike):
        yield from _read_path(Path(given))
    elif isinstance(given, Manifest):
        yield ManifestText(_to_json(_from_struct(given)) if given.HasField("object") else given.text)
    elif (manifests := manifests_of(given)) is not None:
        yield from _texts_of(manifests)
    elif isinstance(given, Iterable):
        for item in given:
            # YAML loaders return None for an empty document.
            if item is not None:
                yield from _texts_of(item)
    else:
        raise InvalidArgument(f"manifests: cannot send a {type(given).__name__}; give a dict, text, bytes or a Path")


def _read_path(path: Path) -> list[ManifestText]:
    try:
        files = _files_under(path) if path.is_dir() else [path]
        texts = [_read_file(file) for file in files]
    except OSError as error:
        raise InvalidArgument(f"{error.filename or path}: {error.strerror}") from error
    if not texts:
        raise InvalidArgument(f"{path}: the folder holds no file that ends in {', '.join(_SUFFIXES)}")
    return texts


def _read_file(file: Path) -> ManifestText:
    data = file.read_bytes()
    if file.name not in _KUSTOMIZATIONS:
        return decode(data, str(file))
    # Such a file need not have a kind or a name. It is sent as an object with both, so that the server's response
    # lists it as skipped.
    metadata = {"name": os.fsencode(file).decode(errors="replace")}
    header = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "metadata": metadata}
    return ManifestText(_to_json(header), str(file))


def _files_under(folder: Path) -> list[Path]:
    """The manifest files under a folder, in order. Skips hidden entries, and does not follow links to folders."""
    files = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if not entry.is_symlink():
                files += _files_under(entry)
        elif entry.suffix.lower() in _SUFFIXES or entry.name in _KUSTOMIZATIONS:
            files.append(entry)
    return files


def _from_struct(manifest: Manifest) -> Any:
    """A manifest's protobuf Struct as a dict. A Struct stores every number as a float, so integers are restored."""

    def parse_number(text: str) -> float:
        number = float(text)
        if abs(number) >= 2**53:
            raise InvalidArgument(f"manifests: {text} is too large for a Struct to carry exactly; send text or a dict")
        return int(number) if number.is_integer() else number

    return json.loads(json_format.MessageToJson(manifest.object), parse_float=parse_number, parse_int=parse_number)


def _json_default(value: object) -> object:
    """Converts values that YAML loaders and Kubernetes clients produce, but that `json` cannot encode."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).isoformat()
    if isinstance(value, datetime.date | decimal.Decimal):
        return str(value)
    if (fields := fields_of(value)) is not None:
        return fields
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_json_default).encode


def _to_json(manifest: Mapping[str, Any]) -> str:
    try:
        return _encode(manifest)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"manifests: a dict is not plain data ({error}); use what JSON can express") from error
