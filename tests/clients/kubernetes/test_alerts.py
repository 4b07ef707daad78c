"""The alert rules in deploy/prometheus."""

import importlib
import re
from urllib.request import urlopen

import yaml
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from tests.manual.pages import PAGES
from tests.support.paths import ROOT
from tests.support.servers import HOST, free_port, wait_until
from tests.support.workers import WorkerProcess

(GROUP,) = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())["groups"]
EXPRESSIONS = " ".join(rule["expr"] for rule in GROUP["rules"])


def test_the_alerts_use_only_metrics_that_are_served():
    for module in ("mirror.mirror", "scheduler.scheduler", "webhook.server"):
        importlib.import_module(f"moorage_kube.{module}")
    address = f"{HOST}:{free_port()}"
    with (
        WorkerProcess("memory", f"--metrics-listen={address}"),
        wait_until(lambda: urlopen(f"http://{address}/metrics"), ignoring=OSError) as page,
    ):
        families = [*text_string_to_metric_families(page.read().decode()), *REGISTRY.collect()]
    served = {family.name + ("_total" if family.type == "counter" else "") for family in families}
    used = set(re.findall(r"moorage_\w+", EXPRESSIONS))
    assert len(used) > 5
    assert used - served == set()


def test_the_alerts_select_only_labels_and_values_that_the_manual_lists():
    rows = PAGES["docs/reference/metrics.md"].splitlines()
    selectors = re.findall(r'(moorage_\w+)\{(\w+)="(\w+)"\}', EXPRESSIONS)
    assert selectors
    for metric, label, value in selectors:
        (row,) = [row for row in rows if row.startswith(f"| `{metric}`")]
        assert f"`{label}`" in row
        assert f"`{value}`" in row
