"""The commands, on a dump with no server."""

import json

import pytest
from click.testing import CliRunner

from moorage_cli import main
from tests.support.objects import a_node, a_pod, a_slice, allocated, gpus
from tests.support.plans import DEVICE_SETUP, from_template, made_for, running

DUMP = [
    *(a_node("n1"), a_node("n2"), a_slice("n1", gpus(2)), a_slice("n2", gpus(2)), *DEVICE_SETUP),
    *(running("train", "n1", "2", **from_template("one")), made_for("train", allocated("n1", "gpu-0"))),
    running("bare", "n2", "6", owner=None, priority=50),
]
URGENT, MODEST = a_pod("urgent", "8", priority=9), a_pod("modest", "4", **from_template("one"))
CASES = {
    "drain n1": (None, 0, ["n1 can go.", "default/train 1 replicaset/owner n1 n2 gpu-0"]),
    "drain n2": (None, 1, ["n2 cannot go.", "n2 default/bare no-controller"]),
    "drain n2 --waive no-controller": (None, 0, ["default/bare n2 n1"]),
    "drain": (None, 0, ["1 of 2 nodes can go, moving 1 pod (1 GPU).", "default/bare: no controller"]),
    "preempt -f -": (
        URGENT,
        0,
        ["It fits with 1 victim (1 GPU).", "default/train 1 replicaset/owner n1 0 default/train-gpu"],
    ),
    "preempt -f - --node n2": (URGENT, 1, ["Preemption is blocked", "default/urgent does not fit"]),
    "headroom -f -": (MODEST, 0, ["Room for 1 more of default/modest", "n1 1 cpu", "4 3 2 no CPU beside it (2)"]),
    "headroom -f - --node n2": (MODEST, 1, ["Room for 0 more"]),
    "headroom": (None, 0, ["default/train 0 1 2 1", "n2 2 2 1 no CPU beside it (1)"]),
}


@pytest.mark.parametrize("command", CASES)
def test_a_table_for_people_and_json_for_programs(command, tmp_path):
    given, code, phrases = CASES[command]
    (dump := tmp_path / "dump.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": DUMP}))
    words = [*command.split(), "--cluster-file", str(dump)]
    table, data = (CliRunner().invoke(main, words + more, input=json.dumps(given)) for more in ([], ["-o", "json"]))
    assert (table.exit_code, data.exit_code) == (code, code), table.output
    assert [phrase for phrase in phrases if phrase not in " ".join(table.stdout.split())] == [], table.stdout
    assert json.loads(data.stdout)["revision"] == "1"
