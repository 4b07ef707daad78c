import pytest

from moorage_server.manifests import (
    POD_CLAIM_ANNOTATION,
    Skipped,
    admit,
    claim_from_template,
    read_demand,
    read_object,
    unpack_object,
)
from moorage_server.model.errors import InvalidInput
from moorage_server.model.reasons import CannotEvaluate
from tests.server.manifests.samples import SAMPLES, TEMPLATE, WORKLOADS, changed
from tests.support.objects import a_pod, manifest

KATA, HIGH = read_object(SAMPLES["RuntimeClass"]), read_object(SAMPLES["PriorityClass"])
NAMES = {
    "Deployment": ["web-deploy-0", "web-deploy-1"],
    "ReplicaSet": ["web-rs-0"],
    "ReplicationController": ["web-rc-0"],
    "StatefulSet": ["data-web-5", "web-5", "data-web-6", "web-6"],
    "Job": ["web-job-0", "web-job-1"],
    "CronJob": ["web-cron-0"],
}


def names(*documents):
    return [each.meta.name for each in read_demand(documents)]


@pytest.mark.parametrize(("kind", "expected"), NAMES.items(), ids=NAMES)
def test_a_workload_is_expanded_into_its_pods(kind, expected):
    assert names(a_pod("first"), WORKLOADS[kind], a_pod("last")) == ["first", *expected, "last"]


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
def test_a_suspended_job_stands_for_the_pods_that_it_would_run(kind):
    assert names(changed(WORKLOADS[kind], "spec.suspend", True)) == NAMES[kind]


@pytest.mark.parametrize(("kind", "field", "value"), [("Deployment", "replicas", 0), ("Job", "parallelism", 0)])
def test_an_idle_workload_has_no_pods(kind, field, value):
    (skipped,) = read_demand([changed(WORKLOADS[kind], f"spec.{field}", value)])
    assert (type(skipped), skipped.kind) == (Skipped, kind)


def test_pods_carry_their_controllers_labels_and_volumes():
    claim, pod, *_ = read_demand([WORKLOADS["StatefulSet"]])
    assert [volume.claim for volume in pod.volumes] == [claim.meta.name]
    assert pod.meta.labels.items() >= {("app", "web"), ("apps.kubernetes.io/pod-index", "5")}
    assert read_demand([WORKLOADS["Job"]])[1].meta.labels["batch.kubernetes.io/job-completion-index"] == "1"
    revised = changed(WORKLOADS["Deployment"], "spec.template.spec.containers.0.image", "new")
    assert len({pod.meta.labels["pod-template-hash"] for pod in read_demand([WORKLOADS["Deployment"], revised])}) == 2


def test_generated_names_are_distinct_and_repeatable():
    pods = [changed(a_pod("", cpu), "metadata.generateName", "web-") for cpu in "112"]
    assert names(*pods) == names(*pods)
    assert len({name for name in names(*pods) if name.startswith("web-")}) == 3
    assert names(pods[0]) != names(pods[2])


def test_kinds_without_pods_are_skipped():
    assert read_demand([manifest("v1", "Service", "a")]) == [Skipped("v1", "Service", "", "a")]


def scaled(replicas, kind="Deployment"):
    return changed(WORKLOADS[kind], "spec.replicas", replicas)


REFUSED = {
    "2,147,483,647 pods": [scaled(2**31 - 1)],
    "10,001 pods": [scaled(5000), scaled(5000), a_pod("a")],
    "bytes; ask for at most": [changed(scaled(10_000), "spec.template.metadata.annotations", {"a": "x" * 20_000})],
    "Rollout a: kind: makes pods": [manifest("argoproj.io/v1alpha1", "Rollout", "a", spec={"template": TEMPLATE})],
    "is not a version": [{**scaled(1), "apiVersion": "extensions/v1beta1"}],
    "did you mean replicas": [changed(scaled(1), "spec.replica", 3)],
    "Deployment web: spec.template.spec.containers: is missing": [changed(scaled(1), "spec.template.spec", {})],
}


@pytest.mark.parametrize(("message", "documents"), REFUSED.items(), ids=REFUSED)
def test_refused_demands(message, documents):
    with pytest.raises(InvalidInput, match=message):
        read_demand(documents)


def test_admission_applies_both_classes_once():
    pod = admit(read_object(a_pod("a", nodeSelector={"pool": "p"}, priorityClassName="high")), KATA, HIGH)
    assert (dict(pod.requests)["cpu"], pod.priority, pod.preempts) == (1250, 9, False)
    assert pod.node_constraints.selector == (("pool", "p"), ("sandbox", "yes"))
    assert KATA.tolerations[0] in pod.node_constraints.tolerations
    assert unpack_object(pod.packed) == pod
    assert admit(pod, KATA, HIGH) is pod


def test_admission_leaves_alone_what_the_api_server_admitted():
    pod = read_object(changed(a_pod("a", priority=1, priorityClassName="high"), "metadata.creationTimestamp", "2025"))
    assert admit(pod, KATA, HIGH) is pod


def test_default_and_built_in_priorities():
    assert admit(read_object(a_pod("a")), None, HIGH).priority == 9
    assert admit(read_object(a_pod("a", priority=3)), None, HIGH).priority == 3
    assert (
        admit(read_object(a_pod("a", priorityClassName="system-node-critical")), None, None).priority == 2_000_001_000
    )


@pytest.mark.parametrize(
    "spec",
    [{"overhead": {"cpu": 1}}, {"nodeSelector": {"sandbox": "no"}}, {"priority": 1, "priorityClassName": "high"}],
)
def test_admission_conflicts(spec):
    with pytest.raises(CannotEvaluate, match=f"spec.{next(iter(spec))}"):
        admit(read_object(a_pod("a", **spec)), KATA, HIGH)


@pytest.mark.parametrize("owner_kind", ["Pod", "PodGroup"])
def test_a_claim_from_a_template_equals_one_read_from_its_manifest(owner_kind):
    template = changed(
        SAMPLES["ResourceClaimTemplate"], "spec.metadata", {"labels": {"a": "b"}, "annotations": {"c": "d"}}
    )
    template = changed(template, "spec.spec.future", 1)
    owner = read_object(SAMPLES[owner_kind])
    claim = claim_from_template(read_object(template), owner, "gpu", "made")
    assert claim == read_object(claim.document())
    assert claim.meta.annotations == {"c": "d", POD_CLAIM_ANNOTATION: "gpu"}
    assert [(each.kind, each.uid, each.controller) for each in claim.meta.owners] == [
        (owner_kind, owner.meta.uid, True)
    ]
