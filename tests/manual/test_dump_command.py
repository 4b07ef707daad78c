import re

from moorage_server.manifests import KINDS
from tests.support.paths import ROOT


def plural(kind):
    name = kind.lower()
    return name[:-1] + "ies" if name.endswith("y") else name + ("es" if name.endswith("s") else "s")


def test_the_dump_command_lists_every_kind_that_moorage_stores():
    page = (ROOT / "docs/start/explain-a-pending-pod.md").read_text().replace("\\\n", "")
    lists = re.findall(r"^kubectl get -A -o json (\S+) >>? dump.json$", page, re.MULTILINE)
    assert {name.partition(".")[0] for names in lists for name in names.split(",")} == set(map(plural, KINDS))
