import json
import os
import re
from datetime import UTC, datetime

from moorage import Client
from tests.support.queues import GPU, a_queue, group, pod_group, pool, queued


def rows(result):
    return [re.split(r" {2,}", line.strip()) for line in result.stdout.splitlines() if line]


def dump(run, *words, objects, **options):
    return run("queues --cluster-file -", *words, objects=objects, **options)


def test_the_tree_shows_limits_borrowing_and_a_stopped_queue(run):
    lender = a_queue("lender", group(a=(4, None, 3)), cohortName="all", stopPolicy="Hold")
    team = a_queue("team", group(a=("500m", 2)), cohortName="all", queueingStrategy="StrictFIFO")
    shown = dump(run, objects=[*pool("a"), *lender, *team, queued("runs", "1500m", nodeName="a-0")])
    assert shown.stdout.splitlines() == [
        "QUEUE     FLAVOR  RESOURCE  QUOTA  USED   BORROWED  FREE  MAY BORROW  MAY LEND  WAITING  NOTE",
        "all       a       cpu       3500m  1500m  0         2                           0        cohort",
        "  lender  a       cpu       4      0      0         3                 3         0        stopPolicy Hold",
        "  team    a       cpu       500m   1500m  1         1     2                     0        StrictFIFO",
        "",
        "No workload is waiting.",
    ]


def test_a_part_of_a_device_that_rounds_to_a_whole_number_has_no_point(run):
    shown = dump(run, objects=[*pool("a"), *a_queue("team", group(GPU, a="9999900u"))])
    assert rows(shown)[1][:4] == ["team", "a", GPU, "10"]


def a_full_queue():
    pods = [queued("wide", "9", priority=3), queued("fits", "2", priority=2), queued("greedy", "99", priority=1)]
    return [*pool("a"), *a_queue("team", group(a=20)), *a_queue("idle", group(a=1)), *pods]


def test_the_line_tells_quota_from_room_and_can_be_narrowed(run):
    line = [(row[0], row[4]) for row in rows(dump(run, objects=a_full_queue())) if row[0].startswith("Pod ")]
    assert line == [
        ("Pod default/wide", "lacks room"),
        ("Pod default/fits", "can start"),
        ("Pod default/greedy", "lacks quota"),
    ]
    first = json.loads(dump(run, "team", "--limit=1", "-o", "json", objects=a_full_queue()).stdout)
    assert [each["name"] for each in first["queues"] + first["workloads"]] == ["team", "Pod default/wide"]
    assert "For more, give --limit" in dump(run, "--limit=2", objects=a_full_queue()).stdout


def test_a_name_that_matches_no_queue_is_an_error(run):
    assert "there is no ClusterQueue 'taem'" in dump(run, "taem", objects=a_full_queue(), code=2).stderr
    assert "namespace 'ml' has no LocalQueue" in dump(run, "-n", "ml", objects=a_full_queue(), code=2).stderr
    assert run("queues").stdout == "The cluster has no LocalQueue, so no pod has a queue.\n"


def test_held_room_is_shown_with_its_expected_start_and_asking_a_server_holds_none(two_nodes, worker):
    running = queued("runs", nodeName="a-0", activeDeadlineSeconds=5400)
    running["status"] = {"startTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
    objects = [*pool("a", 2), *a_queue("team", group(a=99)), running, *pod_group("big", "8", "8")]
    offline = dump(two_nodes, objects=objects).stdout
    assert re.search(r"lacks room +in 1h30m .*would hold room for .*default/big on a-0, a-1\.", offline, re.DOTALL)
    two_nodes("apply -f -", objects=objects)
    assert "Room is held" not in two_nodes("queues").stdout
    with Client(worker.address, cluster=os.environ["MOORAGE_CLUSTER"]) as client:
        client.hold_room()
    assert re.search(
        r"in 1h30m .*Room is held for .*default/big on a-0, a-1, for", two_nodes("queues").stdout, re.DOTALL
    )


def test_a_queue_that_admits_nothing_says_why_although_no_pod_waits(run, worker):
    flawed = [*a_queue("flavorless", group(b=1)), *a_queue("checked", group(a=1), admissionChecks=["x"])]
    objects = [*pool("a"), *flawed, *a_queue("fine", group(a=1)), *a_queue("member", group(a=1), cohortName="all")]
    with Client(worker.address, cluster=os.environ["MOORAGE_CLUSTER"]) as client:
        client.apply([*objects, *a_queue("typo", group(a="8GB"))], fence_unreadable=True)
    shown = run("queues")
    assert [row[0] for row in rows(shown) if row[-1] == "inactive"] == ["member", "checked", "flavorless", "typo"]
    assert "Every queue in a cohort is stopped while ClusterQueue.kueue.x-k8s.io typo cannot be read" in shown.stdout
    assert "cannot evaluate spec.admissionChecks of" in shown.stdout
    assert "ClusterQueue flavorless names ResourceFlavor b, which does not exist" in shown.stdout
    assert "'8GB' is not a quantity" in run("queues typo").stdout
