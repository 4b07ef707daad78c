"""The tables of the reference pages agree with the code and with the stored benchmark results."""

import json
import re

from benchmarks import results_page as publishing
from moorage.v1 import cluster_pb2, placement_pb2, planning_pb2
from moorage_server.commit.clusters import Clusters
from moorage_server.rpc.middleware.handlers import method_name
from moorage_server.worker.server import services
from moorage_store import open_store
from tests.manual.pages import PAGES
from tests.support.paths import ROOT


def test_the_api_page_gives_every_call_its_role():
    rows = re.findall(
        r"^\| \w* ?\| (`.*?`) \| .* \| (read|reserve|admin) \|$", PAGES["docs/reference/api.md"], re.MULTILINE
    )
    documented = {call: role for calls, role in rows for call in re.findall(r"`(\w+)`", calls)}
    served = services(Clusters(open_store("memory")))
    assert documented == {
        method.name: getattr(servicer, method_name(method)).role.name.lower()
        for service, servicer in served.items()
        for method in service.methods
    }


def test_every_name_in_the_table_of_go_packages_is_in_the_api():
    pool = cluster_pb2.DESCRIPTOR.pool
    calls = {
        m.name
        for file in (cluster_pb2, placement_pb2, planning_pb2)
        for s in file.DESCRIPTOR.services_by_name.values()
        for m in s.methods
    }
    cells = re.findall(r"^\| `.*? \| (.*) \|$", PAGES["docs/reference/comparison.md"], re.MULTILINE)
    names = {name for cell in cells for name in re.findall(r"`([A-Z]\w+(?:\.\w+)?)`", cell)} - calls
    assert len(names) > 20
    for message, _, field in (name.partition(".") for name in sorted(names) if not name.isupper()):
        assert field in pool.FindMessageTypeByName(f"moorage.v1.{message}").fields_by_name, (message, field)


def test_the_benchmarks_page_shows_the_stored_results():
    page, results = PAGES["docs/reference/benchmarks.md"], json.loads((ROOT / "benchmarks/results.json").read_text())
    assert results.keys() == publishing.TABLES.keys()
    assert publishing.with_tables(page, results) == page
