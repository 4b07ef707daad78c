import re

from moorage_server.manifests import KINDS
from tests.support.paths import ROOT


def plural(kind):
    name = kind.partition(".")[0].lower()
    return name[:-1] + "ies" if name.endswith("y") else name + ("es" if name.endswith("s") else "s")


def test_the_dump_command_lists_every_kind_that_moorage_stores():
    page = (ROOT / "docs/start/explain-a-pending-pod.md").read_text().replace("\\\n", "")
    lists = re.findall(r"^kubectl get -A -o json (\S+) >>? dump.json$", page, re.MULTILINE)
    (loop,) = re.findall(r"^for kind in (.+); do$", page, re.MULTILINE)
    names = [*",".join(lists).split(","), *loop.split()]
    assert sorted(name.partition(".")[0] for name in names) == sorted(map(plural, KINDS))
    assert {f"{plural(kind)}.{kind.partition('.')[2]}" for kind in KINDS if "." in kind} <= set(names)
