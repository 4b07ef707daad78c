"""Which GPUs are counted, and which of them are free."""

import json

import pytest

from tests.support.objects import a_node, a_pod, a_slice, gpus

MIG = "nvidia.com/mig-1g.10gb"


def a_mig_node(ready="True", **spec):
    node = a_node("n", resources={MIG: "7"}, **spec)
    node["status"]["conditions"] = [{"type": "Ready", "status": ready}]
    return node


def tainted(key):
    return a_mig_node(taints=[{"key": key, "effect": "NoSchedule"}])


NODES = {
    "healthy": (a_mig_node(), ""),
    "with an ordinary taint": (tainted("nvidia.com/gpu"), ""),
    "cordoned": (a_mig_node(unschedulable=True), "cordoned"),
    "not ready": (a_mig_node("False"), "not ready"),
    "silent": (a_mig_node("Unknown"), "not ready"),
    "unreachable": (tainted("node.kubernetes.io/unreachable"), "not ready"),
}


@pytest.mark.parametrize(("node", "problem"), NODES.values(), ids=NODES)
def test_gpus_are_free_only_on_a_node_in_service(run, node, problem):
    user = a_pod("user", resources={MIG: "2"}, nodeName="n")
    run("apply -f - --cluster", cluster := f"counts-{id(node)}", objects=[node, a_slice("n", gpus(1)), user])

    top = run("top --once --cluster", cluster).stdout
    assert all(words in top for words in ("8 GPUs", "2 taken", f"{0 if problem else 6} free", problem))
    devices = run("snapshot --section devices --cluster", cluster).stdout
    assert f"gpu-0   {f'node {problem}' if problem else 'free'}" in devices
    tolerant = a_pod("plain", tolerations=[{"operator": "Exists"}])
    headroom = json.loads(run("headroom -f - -o json --cluster", cluster, objects=tolerant).stdout)
    assert {each["kind"]: (each["total"], each["free"]) for each in headroom["gpus"]} == {
        MIG: (7, 0 if problem else 5),
        "gpu.example.com": (1, 0 if problem else 1),
    }
