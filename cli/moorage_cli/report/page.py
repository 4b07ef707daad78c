"""Builds the report as one HTML file, with its data, style and scripts inline.

The page's Content Security Policy lists the hashes of the style and the script, so nothing else can run or load.
"""

from __future__ import annotations

import base64
import hashlib
from importlib.resources import files
from string import Template

import msgspec

from moorage_cli.report.facts import Facts

# These are joined into one script in this order, so each can use the others' top-level names without imports.
_SCRIPTS = ("text.js", "details.js", "use.js", "map.js", "domains.js", "panels.js", "main.js")


def render(facts: Facts) -> str:
    style, script = _asset("style.css"), "\n".join(map(_asset, _SCRIPTS))
    # User text appears only in this JSON. Escaping "<" means that no name can close the <script> element around it.
    data = msgspec.json.encode(facts).decode().replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), data=data
    )


def _asset(name: str) -> str:
    return files("moorage_cli.report").joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
