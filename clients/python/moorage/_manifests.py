"""From whatever form a caller has its manifests in, to named texts. The server does the parsing."""

from __future__ import annotations

import codecs
import datetime
import decimal
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import json_format

from moorage._errors import InvalidArgument
from moorage.v1.common_pb2 import Manifest

_One: TypeAlias = Mapping[str, Any] | str | bytes | os.PathLike[str] | Manifest
Manifests: TypeAlias = _One | Iterable[_One]
"""A dict, JSON or YAML as text or bytes, the Path of a file or folder, a Manifest message, or any number of these."""

_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
_MANIFEST_FIELD = re.compile(r"(?:\w+\.)?manifests(?:\[(\d+)\])?: ")
_OBJECT = re.compile(r"(?P<kind>[^\s:]+) (?:without a name|(?:(?P<namespace>[^\s/]+)/)?(?P<name>'.*?'|\S+)): ")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Source(str):
    """Text that remembers the file it came from, so that an error can name it."""

    name: str

    def __new__(cls, text: str, name: str = "") -> Source:
        source = super().__new__(cls, text)
        source.name = name
        return source


def sources(manifests: Manifests) -> list[Source]:
    return list(_sources(manifests))


def decode(data: bytes, name: str = "") -> Source:
    """UTF-8, UTF-16 or UTF-32. Without a byte order mark, the zeros around the first character tell which."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and data[:1] == b"\0":
        encoding = "utf-32-be" if data[1:2] == b"\0" else "utf-16-be"
    elif encoding is None and data[1:2] == b"\0":
        encoding = "utf-32-le" if data[2:4] == b"\0\0" else "utf-16-le"
    try:
        return Source(data.decode(encoding or "utf-8-sig"), name)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"line {line:,} is not valid {error.encoding.upper()}; save it as UTF-8"
        raise InvalidArgument(f"{name or 'manifests'}: {problem}") from error


def to_message(source: Source) -> Manifest:
    try:
        return Manifest(text=source)
    except ValueError as error:
        raise InvalidArgument(f"{source.name or 'manifests'}: the text is not valid Unicode") from error


def locate(complaint: str, texts: Sequence[Source]) -> str:
    """Puts the file's name before a worker's complaint, which starts with a manifest's index or an object's name."""
    suspects: Sequence[Source] = ()
    if field := _MANIFEST_FIELD.match(complaint):
        suspects = texts[int(field[1]) :][:1] if field[1] else texts
    elif subject := _OBJECT.match(complaint):
        suspects = texts
        for key, value in subject.groupdict(default="").items():
            word = re.escape(value.strip("'"))
            line = re.compile(rf"""{key}["']?\s*:\s*["']?{word}(?:List)?(?![-\w.])""")
            if value and value != "default":
                suspects = [text for text in suspects if line.search(text)] or suspects
    names = list(dict.fromkeys(text.name for text in suspects))
    if not 0 < len(names) <= 3 or not all(names):
        return complaint
    return f"{' or '.join(names)}: {complaint[field.end() :] if field else complaint}"


def _sources(given: object) -> Iterator[Source]:
    if isinstance(given, Source):
        yield given
    elif isinstance(given, str):
        if given.endswith(_SUFFIXES) and "\n" not in given and ": " not in given:
            raise InvalidArgument(f"manifests: {given!r} is taken as text, not as a file's name; pass a pathlib.Path")
        yield Source(given.removeprefix("\ufeff"))
    elif isinstance(given, Mapping):
        yield Source(_to_json(given))
    elif isinstance(given, bytes | bytearray):
        yield decode(bytes(given))
    elif isinstance(given, os.PathLike):
        yield from _read(Path(given))
    elif isinstance(given, Manifest):
        yield Source(_to_json(_from_struct(given)) if given.HasField("object") else given.text)
    elif isinstance(given, Iterable):
        for each in given:
            # Loaders give None for an empty YAML document.
            yield from () if each is None else _sources(each)
    else:
        raise InvalidArgument(f"manifests: cannot send a {type(given).__name__}; give a dict, text, bytes or a Path")


def _read(path: Path) -> list[Source]:
    try:
        files = _files_under(path) if path.is_dir() else [path]
        found = [decode(file.read_bytes(), str(file)) for file in files]
    except OSError as error:
        raise InvalidArgument(f"{error.filename or path}: {error.strerror}") from error
    if not found:
        raise InvalidArgument(f"{path}: the folder holds no file that ends in {', '.join(_SUFFIXES)}")
    return found


def _files_under(folder: Path) -> list[Path]:
    """Hidden entries are left out, and links to folders are not followed."""
    files = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            files += [entry] if entry.suffix.lower() in _SUFFIXES else []
        elif not entry.is_symlink():
            files += _files_under(entry)
    return files


def _from_struct(manifest: Manifest) -> Any:
    """A Struct holds every number as a float."""

    def whole(text: str) -> float:
        number = float(text)
        if abs(number) >= 2**53:
            raise InvalidArgument(f"manifests: {text} is too large for a Struct to carry exactly; send text or a dict")
        return int(number) if number.is_integer() else number

    return json.loads(json_format.MessageToJson(manifest.object), parse_float=whole, parse_int=whole)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).isoformat()
    if isinstance(value, datetime.date | decimal.Decimal):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain).encode


def _to_json(manifest: Mapping[str, Any]) -> str:
    try:
        return _encode(manifest)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"manifests: a dict is not plain data ({error}); use what JSON can express") from error
