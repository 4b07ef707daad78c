"""The checks that drive `moorage serve` from outside, through reflection alone."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.servers import program
from tests.support.shared import shared_cases, shared_path

pytestmark = pytest.mark.shared

# kube-scheduler keeps a node's host ports in a set, so it frees a port when either of two pods that use it goes.
FORGOTTEN_PORTS = {"ports/1-14", "ports/1-16", "ports/1-18", "ports/1-22", "ports/1-24"}
# The check publishes this case's device under another driver, since a driver's name cannot be empty.
RENAMED_DRIVER = {"empty-driver-name"}


def check(tool, *arguments):
    environment = {
        **os.environ,
        "MOORAGE": f"{sys.executable} -m moorage",
        "REDIS_SERVER": str(program("redis-server")),
    }
    command = [sys.executable, "-B", shared_path("tools", tool), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("suites", "wrong"),
    [("scheduler", FORGOTTEN_PORTS), ("allocator selectors", RENAMED_DRIVER), ("reports", set())],
    ids=["scheduler", "upstream", "reports"],
)
def test_recorded_cases_agree(suites, wrong):
    output = check("conform.py", *suites.split()).stdout
    right, total = map(int, re.search(r"^(\d+) of (\d+) cases right$", output, re.MULTILINE).groups())
    assert (set(re.findall(r"^  (\S+):", output, re.MULTILINE)), total - right) == (wrong, len(wrong)), output


def host_ports(pod):
    spec = pod["spec"]
    running = spec["containers"] + [each for each in spec.get("initContainers", []) if each.get("restartPolicy")]
    ports = (port for container in running for port in container.get("ports", []) if port.get("hostPort"))
    return {(port.get("hostIP") or "0.0.0.0", port["protocol"], port["hostPort"]) for port in ports}


@pytest.mark.parametrize("name", sorted(FORGOTTEN_PORTS))
def test_each_port_case_that_differs_deletes_one_of_two_users_of_a_port(name):
    (case,) = (case for case in shared_cases("scheduler", "ports.jsonl.gz") if case["name"] == name)
    bound = {each["metadata"]["name"]: each for each in case["objects"] if each["kind"] == "Pod"}
    doubled = set()
    for step in case["steps"]:
        if gone := bound.pop(step.get("delete", {}).get("name"), None):
            neighbours = (pod for pod in bound.values() if pod["spec"]["nodeName"] == gone["spec"]["nodeName"])
            doubled |= host_ports(gone) & {port for pod in neighbours for port in host_ports(pod)}
    assert doubled


def test_nothing_is_given_twice_or_left_over_when_workers_race():
    result = check("contend.py", "--repeat", "1")
    assert result.returncode == 0, result.stdout + result.stderr
