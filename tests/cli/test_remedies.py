"""The end of `moorage why`. Every command that it prints is run as a shell would run it."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.e2e.operations.test_access import token, write_callers
from tests.support.objects import a_node, a_pod
from tests.support.plans import running
from tests.support.queues import KUEUE, a_queue, group, pod_group, pool, queued
from tests.support.workers import running_worker


def printed_commands(output):
    return [line.strip() for line in output.splitlines() if line.startswith("    moorage ")]


def write(path, objects):
    path.write_text("\n---\n".join(map(json.dumps, objects)))
    return path


IN_QUEUE = {"memory": "0", "labels": {KUEUE + "queue-name": "team"}}
HALF_FULL = [*pool("a", 2), running("low", "a-0", "4", **IN_QUEUE), running("other", "a-1", "4", **IN_QUEUE)]
GANG = pod_group("g", "6", "2", priority=1)
QUEUED = [*HALF_FULL, *a_queue("team", group(a=4)), *GANG]
ALL = {"why", "make-room", "preempt", "scale-up"}
FORMS = {
    "a pod": ([*HALF_FULL, a_pod("p", "8", priority=1)], "p", ALL),
    "the only pending pod": ([*HALF_FULL, a_pod("p", "8", priority=1)], "", ALL),
    "on one node": ([*HALF_FULL, a_pod("p", "8", priority=1)], "p --node a-1 --policy pack", ALL - {"scale-up"}),
    "after a change": ([*HALF_FULL, a_pod("p", "9", priority=1)], "p --what-if request:cpu=8", ALL),
    "a member of a gang": ([*HALF_FULL, *GANG], "g-1", ALL),
    "a gang": ([*HALF_FULL, *GANG], "podgroup/g", ALL),
    "a member in a file": ([*HALF_FULL, *GANG], "-f MEMBER", ALL),
    "without its gang": ([*HALF_FULL, *GANG], "g-0 --ignore-gang-markings", ALL),
    "over its quota": (QUEUED, "podgroup/g", {"why", "make-room", "scale-up"}),
}


@pytest.mark.parametrize(("objects", "words", "expected"), FORMS.values(), ids=FORMS.keys())
def test_each_command_shows_that_the_pods_then_fit(two_nodes, tmp_path, objects, words, expected):
    other = ["--cluster", tmp_path.name]
    two_nodes("apply -f -", *other, objects=objects)
    member = write(tmp_path / "a member.yaml", GANG[1:])
    arguments = [member if word == "MEMBER" else word for word in words.split()]
    commands = [shlex.split(each)[1:] for each in printed_commands(two_nodes("why", *arguments, *other, code=1).stdout)]
    assert {command[0] for command in commands} == expected
    for command in commands:
        two_nodes(*command, code=0)


def test_a_workload_is_found_in_the_dump_by_each_command(run):
    advice = json.loads(run("why job/train -n ml --cluster-file examples/pending-gang.yaml -o json", code=1).stdout)
    remedies = {each["kind"]: each for each in advice["advice"][0]["remedies"]}
    shown = {kind: run(*shlex.split(each["command"])[1:]).stdout for kind, each in remedies.items()}
    assert "ml/notebook-0" in shown["REMEDY_KIND_MOVES"]
    assert remedies["REMEDY_KIND_NODES"]["message"] == "Add 1 node like gpu-2 in the same rack"
    assert "This assumes request:nvidia.com/gpu=7" in shown["REMEDY_KIND_REQUEST"]
    assert "gpu-2" in shown["REMEDY_KIND_NODES"]


@pytest.mark.slow
def test_a_command_survives_a_shell(run, tmp_path):
    dump = write(tmp_path / "it's $HOME; a\ttab.yaml", [a_node("n"), a_pod("p", "9")])
    (command,) = printed_commands(run("why --cluster-file", dump, code=1).stdout)
    script = f'moorage() {{ {shlex.quote(sys.executable)} -m moorage "$@"; }}; {command}'
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, "default/p fits now" in result.stdout) == (0, True), result.stderr


def test_commands_that_read_standard_input_say_so(two_nodes):
    assert "same standard input" in two_nodes("why -f -", objects=[a_pod("p", "9")], code=1).stdout


@pytest.mark.parametrize(
    ("quota", "cpu", "lack"),
    [(8, "4", "quota, not room"), (16, "8", "room, not quota"), (8, "8", "both quota and room")],
)
def test_quota_is_told_from_room(run, tmp_path, quota, cpu, lack):
    dump = write(tmp_path / "dump.yaml", [*HALF_FULL, *a_queue("team", group(a=quota)), queued("p", cpu)])
    assert f"\nIt lacks {lack}.\n" in run("why p --cluster-file", dump, code=1).stdout


def test_a_list_has_the_first_remedy_of_each_pod(two_nodes):
    two_nodes("apply -f -", objects=[a_pod("large", "9"), a_pod("picky", nodeSelector={"pool": "x"}), a_pod("fits")])
    assert two_nodes("why", code=1).stdout.split("\n\n")[1].splitlines() == [
        "PENDING POD    WHAT WOULD HELP",
        "default/large  Request 8 of cpu instead of 9",
        "default/picky  Stop selecting nodes by the label pool",
    ]


def test_the_search_can_be_skipped(run):
    assert "What would help" not in run("why ml/finetune --remedy-time 0", code=1).stdout


def test_a_pod_that_fits_is_told_what_it_waits_behind(run, tmp_path):
    strict = a_queue("team", group(a=12), queueingStrategy="StrictFIFO")
    dump = write(tmp_path / "dump.yaml", [*HALF_FULL, *strict, queued("first", "8", priority=1), queued("second")])
    assert "It is 2 of 2 in the line of ClusterQueue team: " in run("why second --cluster-file", dump).stdout


def test_a_token_for_one_namespace_gets_only_commands_that_it_may_run(run, tmp_path, monkeypatch):
    team = {"name": "team", "token": token("team"), "roles": {"*": "read"}, "namespaces": ["default"]}
    others = [running(f"classified-{index}", f"a-{index}", "4", namespace="secret") for index in range(2)]
    objects = [*pool("a", 2), *others, *a_queue("team", group(a=2)), queued("p", "4"), queued("large", "8")]
    with running_worker(access_file=write_callers(tmp_path / "access.json", team, root={"*": "admin"})) as worker:
        monkeypatch.setenv("MOORAGE_SERVER", worker.address)
        monkeypatch.setenv("MOORAGE_TOKEN", token("root"))
        run("apply -f -", objects=objects)
        monkeypatch.setenv("MOORAGE_TOKEN", token("team"))
        shown = "".join(run(f"why {words}", code=1).stdout for words in ("p", "large", "-n default"))
        assert "It is waiting in the line of ClusterQueue team: it waits for quota." in shown
        assert "classified" not in shown
        assert [run(*shlex.split(each)[1:]).exit_code for each in printed_commands(shown)] == [0, 0, 0]
