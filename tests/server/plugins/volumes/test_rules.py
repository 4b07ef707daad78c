"""Where a pod's volumes let it go, on three nodes: n1 and n2 in zone a, n3 in zone b."""

import pytest

from moorage_server.model.reasons import CannotEvaluate, Cause, CauseCode, Reason, Unschedulable
from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod
from tests.support.volumes import (
    CSI_DRIVER,
    READ_WRITE_ONCE_POD,
    StorageCluster,
    a_capacity,
    a_csi_node,
    a_driver,
    a_storage_class,
    a_volume,
    a_volume_claim,
    an_attachment,
    bound_pair,
    deleting,
    ephemeral,
    node_affinity,
    three_nodes,
    using,
    with_metadata,
)

ALL = "n1 n2 n3"
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
LOCAL, DYNAMIC, TRACKED = a_storage_class(), a_storage_class("dynamic", CSI_DRIVER), a_driver(storageCapacity=True)
ONE_USED = [*bound_pair("old"), using("old", name="other", on="n1")]
BY_NAME = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
C, NEW = a_volume_claim("c"), a_volume_claim("c", of="dynamic")


def ebs(volume_id, **fields):
    return {"awsElasticBlockStore": {"volumeID": volume_id, **fields}}


def gce(read_only):
    return {"gcePersistentDisk": {"pdName": "disk", "readOnly": read_only}}


def rbd(*monitors, **fields):
    return {"rbd": {"monitors": list(monitors), "image": "disk", **fields}}


def iscsi(lun):
    return {"iscsi": {"iqn": "iqn.2001-04.com.example:disk", "targetPortal": "storage.example.com", "lun": lun}}


def other(*sources, on="n1"):
    return using(*sources, name="other", on=on)


def owned(claim, uid="u1"):
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "pod", "uid": uid, "controller": True}
    return with_metadata(claim, ownerReferences=[owner])


FEASIBLE = {
    "a bound volume's node affinity confines the pod": (
        bound_pair("c", nodeAffinity=node_affinity(ZONE, "a")),
        ["c"],
        "n1 n2",
    ),
    "a volume's matchFields are passed over": (
        bound_pair("c", nodeAffinity={"required": {"nodeSelectorTerms": [BY_NAME]}}),
        ["c"],
        ALL,
    ),
    "a zone label confines the pod": (bound_pair("c", labels={ZONE: "b"}), ["c"], "n3"),
    "a zone label may list zones": (bound_pair("c", labels={ZONE: "b__c"}), ["c"], "n3"),
    "a zone label with an empty zone is passed over": (bound_pair("c", labels={ZONE: "b____c"}), ["c"], ALL),
    "a beta zone label matches a node's current one": (bound_pair("c", labels={BETA_ZONE: "b"}), ["c"], "n3"),
    "a current zone label does not match a node's beta one": (
        [*bound_pair("c", labels={ZONE: "b"}), a_node("n4", labels={BETA_ZONE: "b"})],
        ["c"],
        "n3",
    ),
    "a node without zone labels is in every zone": (
        [*bound_pair("c", labels={ZONE: "b"}), a_node("n4")],
        ["c"],
        "n3 n4",
    ),
    "a count equal to the limit fits": ([*ONE_USED, *bound_pair("c"), a_csi_node("n1", 2)], ["c"], ALL),
    "one over the limit does not": ([*ONE_USED, *bound_pair("c"), a_csi_node("n1", 1)], ["c"], "n2 n3"),
    "a driver without a count has no limit": ([*ONE_USED, *bound_pair("c"), a_csi_node("n1", None)], ["c"], ALL),
    "a shared volume adds nothing, even to an overfull node": ([*ONE_USED, a_csi_node("n1", 0)], ["old"], ALL),
    "a claim named twice counts once": ([*bound_pair("c"), a_csi_node("n1", 1)], ["c", "c"], ALL),
    "two volumes with one handle count once": (
        [
            *ONE_USED,
            *bound_pair("c", source={"csi": {"driver": CSI_DRIVER, "volumeHandle": "old"}}),
            a_csi_node("n1", 1),
        ],
        ["c"],
        ALL,
    ),
    "an unbound claim counts against its class's driver": (
        [*ONE_USED, DYNAMIC, NEW, a_csi_node("n1", 1)],
        ["c"],
        "n2 n3",
    ),
    "an attachment without a pod counts": (
        [a_volume("left"), an_attachment("left", "n1"), *bound_pair("c"), a_csi_node("n1", 1)],
        ["c"],
        "n2 n3",
    ),
    "an attachment and its pod count once": (
        [*ONE_USED, an_attachment("old", "n1"), *bound_pair("c"), a_csi_node("n1", 2)],
        ["c"],
        ALL,
    ),
    "a volume that is attached but unused counts again": (
        [*bound_pair("c"), an_attachment("c", "n1"), a_csi_node("n1", 1)],
        ["c"],
        "n2 n3",
    ),
    "an inline disk counts against its CSI driver": (
        [other(ebs("vol-1")), a_csi_node("n1", 1, EBS)],
        [ebs("vol-2")],
        "n2 n3",
    ),
    "an in-tree volume and the inline disk that it names count once": (
        [other(ebs("vol-1")), *bound_pair("c", source=ebs("aws://a/vol-1")), a_csi_node("n1", 1, EBS)],
        ["c"],
        ALL,
    ),
    "an in-tree provisioner counts against its CSI driver": (
        [a_storage_class("dynamic", "kubernetes.io/aws-ebs"), NEW, a_csi_node("n1", 0, EBS)],
        ["c"],
        "n2 n3",
    ),
    "a migrated node goes by the driver's zone label": (
        [
            *bound_pair("c", source=ebs("vol-1"), nodeAffinity=node_affinity(ZONE, "a")),
            a_node("n4", labels={EBS_ZONE: "a"}),
            *(a_csi_node(node, 9, EBS, "kubernetes.io/aws-ebs") for node in ("n1", "n4")),
        ],
        ["c"],
        "n2 n4",
    ),
    "on a migrated node a zone label becomes node affinity": (
        [*bound_pair("c", source=ebs("vol-1"), labels={ZONE: "a"}), a_csi_node("n1", 9, EBS, "kubernetes.io/aws-ebs")],
        ["c"],
        "n2",
    ),
    "a ReadWriteOncePod claim in use rules out every node": (
        [*bound_pair("c", READ_WRITE_ONCE_POD), other("c")],
        ["c"],
        "",
    ),
    "a ReadWriteOncePod claim is not used by a pod on an unknown node": (
        [*bound_pair("c", READ_WRITE_ONCE_POD), other("c", on="gone")],
        ["c"],
        ALL,
    ),
    "a ReadWriteOnce claim may be shared": (ONE_USED, ["old"], ALL),
    "readers share a GCE disk": ([other(gce(True))], [gce(True)], ALL),
    "a writer shares no GCE disk": ([other(gce(False))], [gce(True)], "n2 n3"),
    "readers share no EBS disk": ([other(ebs("vol-1", readOnly=True))], [ebs("vol-1", readOnly=True)], "n2 n3"),
    "an iSCSI target clashes whatever the LUN": ([other(iscsi(0))], [iscsi(1)], "n2 n3"),
    "an RBD image clashes through one common monitor": ([other(rbd("x", "y"))], [rbd("y", "z", pool="rbd")], "n2 n3"),
    "RBD images of other monitors do not clash": ([other(rbd("x"))], [rbd("y")], ALL),
    "an unbound claim needs a volume that is large enough": (
        [LOCAL, C, a_volume("x", 9, on="n1"), a_volume("y", on="n2")],
        ["c"],
        "n2",
    ),
    "a volume of another class, mode, access or attributes class does not suit": (
        [
            LOCAL,
            C,
            a_volume("w", of="else"),
            a_volume("x", volumeMode="Block"),
            a_volume("y", accessModes=["ReadOnlyMany"]),
            a_volume("z", volumeAttributesClassName="gold"),
        ],
        ["c"],
        "",
    ),
    "a volume that is released, deleting or another's is not available": (
        [LOCAL, C, a_volume("x", phase="Released"), deleting(a_volume("y")), a_volume("z", claim="else")],
        ["c"],
        "",
    ),
    "a claim's selector chooses among volumes": (
        [
            LOCAL,
            a_volume_claim("c", selector={"matchLabels": {"speed": "fast"}}),
            a_volume("x", on="n1"),
            a_volume("y", on="n2", labels={"speed": "fast"}),
        ],
        ["c"],
        "n2",
    ),
    "two claims need two volumes": (
        [LOCAL, C, a_volume_claim("d"), a_volume("x", on="n1"), a_volume("y", on="n2"), a_volume("z", on="n2")],
        ["c", "d"],
        "n2",
    ),
    "the smaller claim chooses first, even if that starves the larger": (
        [
            LOCAL,
            a_volume_claim("c", 5),
            a_volume_claim("d", selector={"matchLabels": {"speed": "fast"}}),
            a_volume("x", labels={"speed": "fast"}),
            a_volume("y", 20),
        ],
        ["d", "c"],
        "",
    ),
    "a pre-bound volume is the only choice": (
        [LOCAL, C, a_volume("x", on="n1"), a_volume("y", on="n2", claim="c", phase="Bound")],
        ["c"],
        "n2",
    ),
    "a pre-bound volume that is too small is passed over": (
        [LOCAL, C, a_volume("x", on="n1"), a_volume("y", 9, on="n2", claim="c")],
        ["c"],
        "n1",
    ),
    "a volume bound to an earlier claim of the name is not pre-bound": (
        [LOCAL, C, a_volume("y", on="n2", claimRef={"namespace": "default", "name": "c", "uid": "old"})],
        ["c"],
        "",
    ),
    "out of a pre-bound volume's reach one is provisioned": (
        [DYNAMIC, NEW, a_volume("y", on="n2", claim="c", of="dynamic")],
        ["c"],
        ALL,
    ),
    "allowed topologies confine provisioning but not matching": (
        [a_storage_class("dynamic", CSI_DRIVER, zones="b"), NEW, a_volume("x", on="n1", of="dynamic")],
        ["c"],
        "n1 n3",
    ),
    "a selected node is the only one": ([DYNAMIC, a_volume_claim("c", of="dynamic", selected_node="n2")], ["c"], "n2"),
    "a claim with a selected node takes no existing volume": (
        [LOCAL, a_volume_claim("c", selected_node="n2"), a_volume("x", on="n2")],
        ["c"],
        "",
    ),
    "tracked capacity must be large enough": (
        [DYNAMIC, TRACKED, NEW, a_capacity("a", 9, {ZONE: "a"}), a_capacity("b", 10, {ZONE: "b"})],
        ["c"],
        "n3",
    ),
    "the maximum volume size wins over the capacity": (
        [
            DYNAMIC,
            TRACKED,
            NEW,
            a_capacity("a", 1, {ZONE: "a"}, maximumVolumeSize="10"),
            a_capacity("b", 99, {ZONE: "b"}, maximumVolumeSize="9"),
        ],
        ["c"],
        "n1 n2",
    ),
    "capacity without a topology is nowhere": ([DYNAMIC, TRACKED, NEW, a_capacity("a", 99, None)], ["c"], ""),
    "capacity with an empty topology is everywhere": ([DYNAMIC, TRACKED, NEW, a_capacity("a", 99, {})], ["c"], ALL),
    "each claim of a pod is compared with the capacity alone": (
        [DYNAMIC, TRACKED, NEW, a_volume_claim("d", of="dynamic"), a_capacity("a", 10, {})],
        ["c", "d"],
        ALL,
    ),
    "capacity that the driver does not track is passed over": ([DYNAMIC, NEW, a_capacity("a", 1, {})], ["c"], ALL),
    "a claim without a class gets the default": (
        [a_storage_class("dynamic", CSI_DRIVER, default=True, zones="b"), a_volume_claim("c", of=None)],
        ["c"],
        "n3",
    ),
}

# kube-scheduler 1.34 would wait for a controller, lacks the field, or would leave the node over its limit.
BEYOND_THE_SCHEDULER = {
    "an ephemeral volume counts before its claim exists": (
        [DYNAMIC, a_csi_node("n1", 1)],
        [ephemeral(of="dynamic"), ephemeral(of="dynamic")],
        "n2 n3",
    ),
    "an ephemeral volume uses the claim that its pod owns, whose zone labels are not read": (
        [
            a_volume("x", nodeAffinity=node_affinity(HOSTNAME, "n1"), labels={ZONE: "b"}),
            owned(a_volume_claim("pod-v0", volume="x")),
        ],
        [ephemeral()],
        "n1",
    ),
    "the newest default class wins": (
        [
            with_metadata(
                a_storage_class(zone, CSI_DRIVER, default=True, zones=zone), creationTimestamp=f"{year}-01-01T00:00:00Z"
            )
            for zone, year in (("a", 2024), ("b", 2025))
        ],
        [ephemeral(of=None)],
        "n3",
    ),
    "a driver may insist on being installed": (
        [
            *bound_pair("c"),
            a_driver(preventPodSchedulingIfMissing=True),
            a_csi_node("n1", None),
            a_csi_node("n2", 1, EBS),
        ],
        ["c"],
        "n1",
    ),
    "a matched volume counts against its own driver": ([LOCAL, C, a_volume("x"), a_csi_node("n1", 0)], ["c"], "n2 n3"),
    "a volume is taken once a bound claim names it": (
        [LOCAL, C, a_volume("x"), a_volume_claim("d", volume="x")],
        ["c"],
        "",
    ),
}

MISSING, UNAVAILABLE = CauseCode.MISSING_OBJECT, CauseCode.VOLUME_UNAVAILABLE
REFUSED = {
    "a missing claim": ([], "c", MISSING, "PersistentVolumeClaim default/c"),
    "a missing volume": ([a_volume_claim("c", volume="x")], "c", MISSING, "PersistentVolume x"),
    "a missing class": ([C], "c", MISSING, "StorageClass local"),
    "a lost claim": ([a_volume_claim("c", volume="x", phase="Lost")], "c", UNAVAILABLE, "lost its volume x"),
    "a claim that is being deleted": ([LOCAL, deleting(C)], "c", UNAVAILABLE, "being deleted"),
    "an unbound immediate claim": (
        [a_storage_class(volumeBindingMode="Immediate"), C],
        "c",
        UNAVAILABLE,
        "binds immediately",
    ),
    "an empty class is not the default": (
        [a_storage_class(default=True), a_volume_claim("c", of="")],
        "c",
        UNAVAILABLE,
        "no storage class",
    ),
    "a claim that only names its volume": (
        [LOCAL, a_volume("x"), a_volume_claim("c", volumeName="x")],
        "c",
        UNAVAILABLE,
        "bind-completed",
    ),
    "an ephemeral claim without an owner": (
        [LOCAL, a_volume_claim("pod-v0")],
        ephemeral(),
        UNAVAILABLE,
        "not created for",
    ),
    "an ephemeral claim of an earlier pod": (
        [LOCAL, owned(a_volume_claim("pod-v0"), "u0")],
        ephemeral(),
        UNAVAILABLE,
        "not created for",
    ),
}

CANNOT_EVALUATE = {
    "an unmanaged Azure disk": (
        [],
        {"azureDisk": {"diskURI": "x", "kind": "Shared"}},
        r"spec.volumes\[v0\].azureDisk.kind",
    ),
    "a disk without a name": ([], {"cinder": {"fsType": "ext4"}}, r"spec.volumes\[v0\].cinder.volumeID"),
    "a malformed EBS id": (bound_pair("c", source=ebs("aws://a/x")), "c", "c: spec.awsElasticBlockStore.volumeID"),
}
CASES = FEASIBLE | BEYOND_THE_SCHEDULER


@pytest.mark.parametrize(("objects", "sources", "nodes"), CASES.values(), ids=CASES)
def test_feasible_nodes(objects, sources, nodes):
    assert StorageCluster(*three_nodes(), *objects).feasible(using(*sources, uid="u1")) == nodes.split()


@pytest.mark.parametrize(("objects", "source", "code", "words"), REFUSED.values(), ids=REFUSED)
def test_refused_on_every_node(objects, source, code, words):
    with pytest.raises(Unschedulable, match=words) as raised:
        StorageCluster(*objects).plugin(using(source, uid="u1"))
    assert raised.value.cause.code is code


@pytest.mark.parametrize(("objects", "source", "field"), CANNOT_EVALUATE.values(), ids=CANNOT_EVALUATE)
def test_what_cannot_be_evaluated_names_its_field(objects, source, field):
    with pytest.raises(CannotEvaluate, match=field):
        StorageCluster(*objects).plugin(using(source))


def test_an_ephemeral_claim_whose_name_would_be_too_long_cannot_be_evaluated():
    with pytest.raises(CannotEvaluate, match=r"spec.volumes\[v0\].ephemeral"):
        StorageCluster(LOCAL).plugin(using(ephemeral(), name="p" * 253))


def test_a_pod_without_volumes_that_matter_needs_no_plugin():
    assert StorageCluster().plugin(a_pod("pod", volumes=[{"name": "scratch", "emptyDir": {}}])) is None


def test_the_clusters_claim_wins_over_a_supplied_one():
    cluster = StorageCluster(*three_nodes(), *bound_pair("c", on="n3"))
    assert cluster.feasible(using("c"), [a_volume_claim("c", of=None)]) == ["n3"]
    with pytest.raises(CannotEvaluate, match=r"spec.resources.requests.storage differs"):
        cluster.plugin(using("c"), [a_volume_claim("c", 11)])


def test_a_supplied_claim_cannot_say_that_anothers_volume_is_its_own():
    with pytest.raises(Unschedulable, match="which another claim has"):
        StorageCluster(*bound_pair("c")).plugin(using("d"), [a_volume_claim("d", volume="c")])


def test_a_reason_gives_the_amounts_and_the_holders():
    cluster = StorageCluster(*three_nodes(), *ONE_USED, *bound_pair("c"), a_csi_node("n1", 1))
    cause = Cause(CauseCode.VOLUME_LIMIT, CSI_DRIVER, f"would exceed their volume limit for {CSI_DRIVER}")
    detail = f"{CSI_DRIVER}: wants 1 more, 1 of 1 volumes are in use"
    assert cluster.reasons(using("c"), "n1") == [Reason(cause, detail, 1, 0, ("default/other",))]


def test_one_node_lists_every_failure():
    pair = bound_pair("c", READ_WRITE_ONCE_POD, nodeAffinity=node_affinity(ZONE, "b"), labels={ZONE: "b"})
    cluster = StorageCluster(*three_nodes(), *pair, other("c", gce(False)), LOCAL, a_volume_claim("d"))
    reasons = cluster.reasons(using("c", "d", gce(False)), "n1")
    assert [(reason.cause.code, reason.cause.subject, reason.holders) for reason in reasons] == [
        (CauseCode.VOLUME_IN_USE, "default/c", ("default/other",)),
        (CauseCode.VOLUME_IN_USE, "disk", ("default/other",)),
        (CauseCode.VOLUME_TOPOLOGY, "c", ()),
        (CauseCode.VOLUME_TOPOLOGY, "c", ()),
        (CauseCode.VOLUME_BINDING, "default/d", ()),
    ]
