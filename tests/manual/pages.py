"""Reads the manual's pages, and the commands and output that they show."""

import os
import re
import shlex
import subprocess
import sys

from tests.support.paths import ROOT

MOORAGE = [sys.executable, "-m", "moorage"]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def samples(page):
    """Each `$ command` in a page's code blocks, with the output that is shown below it."""
    found = []
    for block in blocks(page, r"\w*"):
        for sample in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, output = sample.partition("\n")
            found.append((command, output))
    return found


def commands(page, program="moorage"):
    """The arguments of each use of a program, in shell blocks and in samples."""
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines() + [command for command, _ in samples(page)]
    parts = (re.split(r" [>&]", part)[0] for line in lines for part in line.split(" | "))
    return [shlex.split(part, comments=True)[1:] for part in parts if part.startswith(f"{program} ")]


def shows(shown, printed):
    """Whether a sample is exactly this output. A line `...` stands for one or more omitted lines."""
    lines = shown.rstrip().splitlines()
    pattern = "".join(r"(?:.*\n)+" if line.strip() == "..." else re.escape(line) + r"\n" for line in lines)
    return re.fullmatch(pattern, printed.rstrip() + "\n") is not None


def run(command, cwd=ROOT, **environment):
    """Errors are mixed into `stdout`, as on a terminal. The developer's own Moorage settings are left out."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MOORAGE_")}
    settings = {**inherited, "COLUMNS": "120", **environment}
    return subprocess.run(
        command, cwd=cwd, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
