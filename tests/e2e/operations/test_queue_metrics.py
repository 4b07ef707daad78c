from moorage import Client
from moorage.v1.cluster_pb2 import MirrorSettings
from moorage_server.commit.timer import Timer
from moorage_server.worker import metrics, queue_metrics
from tests.support.queues import a_queue, group, pod_group, pool, queued
from tests.support.workers import running_worker

TEAMS = [*pool("a"), *a_queue("team", group(a=1), cohortName="team"), *a_queue("idle", group(a=3), cohortName="team")]


def values(worker, name):
    samples = [sample for family in metrics.collect(worker) for sample in family.samples if sample.name == name]
    return {f"{each.labels['kind']}/{each.labels['queue']}": each.value for each in samples}


def test_each_queue_and_cohort_is_reported_for_as_long_as_it_is_enforced(monkeypatch):
    monkeypatch.setattr(queue_metrics, "_PAUSE_FACTOR", 0)
    with running_worker() as worker, Client(worker.address) as client:
        client.apply([*TEAMS, *pod_group("waits", "2", "2")])
        held = client.reserve(queued("held", "2500m"))
        expected = {
            "quota": [4, 3, 1],
            "used": [2.5, 0, 2.5],
            "borrowed": [0, 0, 1.5],
            "pending_workloads": [1, 0, 1],
            "share": [0, 0, 375],
        }
        for name, amounts in expected.items():
            queues = ("Cohort/team", "ClusterQueue/idle", "ClusterQueue/team")
            assert values(worker, f"moorage_queue_{name}") == dict(zip(queues, amounts, strict=True)), name
        client.release(held.reservation_id)
        assert values(worker, "moorage_queue_used")["ClusterQueue/team"] == 0
        client.configure(mirror=MirrorSettings(enabled=True))
        assert values(worker, "moorage_queue_used") == {}


def test_a_scrape_of_a_busy_cluster_gets_the_last_count(monkeypatch):
    monkeypatch.setattr(queue_metrics, "_PAUSE_FACTOR", 0)
    with running_worker() as worker, Client(worker.address) as client:
        client.apply([*TEAMS, queued("first")])
        assert values(worker, "moorage_queue_pending_workloads")["ClusterQueue/team"] == 1
        client.apply(queued("second"))
        with worker.clusters.get("").queue.exclusively(Timer()):
            assert values(worker, "moorage_queue_pending_workloads")["ClusterQueue/team"] == 1
        assert values(worker, "moorage_queue_pending_workloads")["ClusterQueue/team"] == 2
