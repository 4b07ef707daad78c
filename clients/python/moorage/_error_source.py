"""Finds the file that a server's INVALID_ARGUMENT error is about. The server sees only texts, not file names.

The error has no structured details, so this module has to read the start of its message, which is one of:

    manifests[2]: the text is neither JSON nor YAML ...
    Pod default/web: spec.containers[0].resources ...

Any other message is left as it is. `test_an_error_names_the_file` fails if the server's wording changes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from moorage._manifests import ManifestText

_MANIFESTS_PREFIX = re.compile(r"(?:\w+\.)?manifests(?:\[(?P<index>\d+)\])?: ")
_OBJECT_PREFIX = re.compile(r"(?P<kind>[^\s:]+) (?:without a name|(?:(?P<namespace>[^\s/]+)/)?(?P<name>'.*?'|\S+)): ")
_MAX_FILES_NAMED = 3


def add_file_name(message: str, texts: Sequence[ManifestText]) -> str:
    """Puts the name of the file in front of the message, if it can be narrowed down to a few of the request's texts."""
    if prefix := _MANIFESTS_PREFIX.match(message):
        problem = message[prefix.end() :]
        if prefix["index"]:
            index = int(prefix["index"])
            texts = texts[index : index + 1]
    elif prefix := _OBJECT_PREFIX.match(message):
        problem = message
        texts = _texts_with_fields(texts, prefix.groupdict(default=""))
    else:
        return message
    names = list(dict.fromkeys(text.name for text in texts))
    if not 0 < len(names) <= _MAX_FILES_NAMED or not all(names):
        return message
    return f"{' or '.join(names)}: {problem}"


def _texts_with_fields(texts: Sequence[ManifestText], fields: dict[str, str]) -> Sequence[ManifestText]:
    """Narrows the texts down to those with lines such as `kind: Pod` and `name: web`. Ignores a field that none has."""
    for key, value in fields.items():
        # A manifest in the default namespace need not name it.
        if value and value != "default":
            word = re.escape(value.strip("'"))
            # The items of a typed list, such as a PodList, have no kind of their own.
            line = re.compile(rf"""{key}["']?\s*:\s*["']?{word}(?:List)?(?![-\w.])""")
            texts = [text for text in texts if line.search(text)] or texts
    return texts
