"""From Topologies, flavors and HyperNodes to the domains of each node."""

import random

import pytest

from moorage_server.manifests import InvalidInput, read_object
from moorage_server.model.custom_resources import KaiTopology, KueueTopology
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins.base import Context
from moorage_server.plugins.gangs.topology import find_levels, hypernode_levels, label_level, validate
from moorage_server.plugins.registry import empty_state
from moorage_server.state.keys import key_of
from moorage_server.state.write_set import write_set_of
from tests.support.objects import a_node, a_pod, manifest

KUEUE = "kueue.x-k8s.io/v1beta2"
NODES = [
    a_node("a", labels={"block": "b1", "rack": "r1", "pool": "old"}),
    a_node("b", labels={"block": "b2", "rack": "r1", "pool": "new"}),
    a_node("c", labels={"rack": "r1"}),
    a_node("d"),
]
BY_PATH = {"a": "b1/r1", "b": "b2/r1"}
BY_LABEL = {"a": "r1", "b": "r1", "c": "r1"}


def kueue(name, *labels):
    return manifest(KUEUE, "Topology", name, spec={"levels": [{"nodeLabel": label} for label in labels]})


def kai(name, **aliases):
    levels = [{"nodeLabel": label, "alias": alias} for label, alias in aliases.items()]
    return manifest("kai.scheduler/v1alpha1", "Topology", name, spec={"levels": levels})


def hypernode(name, tier, *members, **spec):
    return manifest(
        "topology.volcano.sh/v1alpha1", "HyperNode", name, spec={"tier": tier, "members": [*members], **spec}
    )


def named(name, kind="Node"):
    return {"type": kind, "selector": {"exactMatch": {"name": name}}}


def matching(pattern, kind="Node"):
    return {"type": kind, "selector": {"regexMatch": {"pattern": pattern}}}


def labelled(kind="Node", **labels):
    return {"type": kind, "selector": {"labelMatch": {"matchLabels": labels}}}


def put(state, *manifests):
    for obj in map(read_object, manifests):
        validate(obj)
        state.put(key_of(obj), obj)


def context_of(*manifests, supplied=()):
    state = empty_state()
    put(state, *manifests)
    given = {(obj.kind, obj.meta.key): obj for obj in map(read_object, supplied)}
    return Context(state, SearchBudget(), supplied=given)


def domains(context, level):
    nodes = context.state.nodes
    assert len(level.ids) == nodes.size
    return {nodes.at(row).name: level.domains[number] for row, number in enumerate(level.ids) if number}


CHOICES = {
    "a level that none lists is the label alone": ([kueue("t", "block")], {}, BY_LABEL),
    "a domain is the whole path": ([kueue("t", "block", "rack")], {}, BY_PATH),
    "a node that lacks a narrower label is left out": ([kueue("t", "rack", "pool")], {}, {"a": "r1", "b": "r1"}),
    "two with the same path agree": ([kueue("t", "block", "rack", "host"), kai("k", block="", rack="")], {}, BY_PATH),
    "the workload names one": ([kueue("t", "block", "rack"), kueue("u", "rack")], {"name": "u"}, BY_LABEL),
    "a name means the scheduler's own kind": (
        [kueue("t", "rack"), kai("t", block="", rack="")],
        {"name": "t", "kind": KaiTopology},
        BY_PATH,
    ),
    "or else the other kind": ([kueue("t", "block", "rack")], {"name": "t", "kind": KaiTopology}, BY_PATH),
}


@pytest.mark.parametrize("in_request", [False, True])
@pytest.mark.parametrize(("objects", "options", "want"), CHOICES.values(), ids=CHOICES)
def test_the_topology_of_a_required_level(objects, options, want, in_request):
    context = context_of(*NODES, supplied=objects) if in_request else context_of(*NODES, *objects)
    found = find_levels(context, "rack", **options)
    assert domains(context, found.required) == want
    assert found.required in found.topology
    assert find_levels(context, "rack", **options).required is found.required


def test_aliases_name_levels():
    context = context_of(*NODES, kai("t", block="spine", rack="leaf"))
    found = find_levels(context, "spine", "leaf")
    assert (found.required.name, found.preferred.name) == ("block", "rack")
    assert found.topology == (found.required, found.preferred)


def test_a_preferred_label_rules_out_no_node():
    context = context_of(*NODES)
    assert domains(context, find_levels(context, "", "rack").preferred) == {**BY_LABEL, "d": "node d"}
    found = find_levels(context, "rack", "block")
    assert domains(context, found.required) == BY_LABEL
    assert domains(context, found.preferred) == {"a": "r1/b1", "b": "r1/b2", "c": "r1/node c"}


def test_a_slice_uses_the_topology_of_its_pod_set():
    context = context_of(*NODES, kueue("t", "block", "rack"), kueue("u", "rack"))
    parent = find_levels(context, "block")
    assert find_levels(context, "rack", parent=parent).required is parent.topology[1]


def test_what_cannot_be_resolved_is_named():
    context = context_of(*NODES, kueue("t", "block", "rack"), kai("u", rack=""))
    with pytest.raises(CannotEvaluate, match=r"x-k8s.io t \(block, rack\) and Topology.kai.scheduler u \(rack\) disa"):
        find_levels(context, "rack")
    with pytest.raises(CannotEvaluate, match="t has no level 'row'; use one of block, rack"):
        find_levels(context, "row", name="t")
    with pytest.raises(Unschedulable, match=r"Topology\.kueue\.x-k8s\.io v does not exist"):
        find_levels(context, "rack", name="v", kind=KueueTopology)


def test_the_flavor_that_the_pod_admits_names_the_topology():
    flavors = {"resourceGroups": [{"flavors": [{"name": "old"}, {"name": "new"}]}]}
    context = context_of(
        *NODES,
        kueue("t", "block", "rack"),
        kueue("u", "rack"),
        manifest(KUEUE, "ResourceFlavor", "old", spec={"nodeLabels": {"pool": "old"}, "topologyName": "t"}),
        manifest(KUEUE, "ResourceFlavor", "new", spec={"nodeLabels": {"pool": "new"}, "topologyName": "u"}),
        manifest(KUEUE, "ClusterQueue", "all", spec=flavors),
        manifest(KUEUE, "LocalQueue", "team", spec={"clusterQueue": "all"}),
    )

    def racks(**spec):
        pod = read_object(a_pod("p", labels={"kueue.x-k8s.io/queue-name": "team"}, **spec))
        return domains(context, find_levels(context, "rack", pod=pod).required)

    assert racks(nodeSelector={"pool": "old", "other": "x"}) == BY_PATH
    terms = [{"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["old"]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    assert racks(affinity={"nodeAffinity": required}) == BY_LABEL
    with pytest.raises(CannotEvaluate, match="disagree"):
        racks()


@pytest.mark.parametrize("seed", range(20))
def test_levels_follow_changes_and_do_not_depend_on_the_order_of_rows(seed):
    chance, labels, current = random.Random(seed), ("block", "rack", "shelf"), {}
    context = context_of(kueue("t", *labels))
    for _ in range(40):
        name = f"n{chance.randrange(25)}"
        if chance.random() < 0.2:
            current.pop(name, None)
            context.state.put(f"Node/{name}", None)
        else:
            current[name] = {label: chance.choice(["", "x", "y"]) for label in labels if chance.random() < 0.9}
            put(context.state, a_node(name, labels=current[name]))
        for depth, level in enumerate(find_levels(context, "rack").topology, 1):
            paths = {name: [own[each] for each in labels[:depth]] for name, own in current.items() if len(own) == 3}
            order = sorted(set(map(tuple, paths.values())))
            assert domains(context, level) == {name: "/".join(path) for name, path in paths.items()}
            assert list(level.domains) == ["", *map("/".join, order)]
        assert domains(context, label_level(context.state, "rack")) == {
            name: own["rack"] for name, own in current.items() if "rack" in own
        }


UNEVEN = [
    hypernode("leaf-1", 1, named("a"), named("absent"), tierName="leaf"),
    hypernode("leaf-2", 1, labelled(block="b2"), tierName="leaf"),
    hypernode("spine", 3, matching("^leaf-|spine", "HyperNode"), matching("^[c]$")),
]


@pytest.mark.parametrize("in_request", [False, True])
def test_an_uneven_tree_of_hypernodes(in_request):
    context = context_of(*NODES, supplied=UNEVEN) if in_request else context_of(*NODES, *UNEVEN)
    leaves = {"a": "leaf-1", "b": "leaf-2"}
    for options in ({"tier": 1}, {"tier": 2}, {"tier_name": "leaf"}):
        assert domains(context, hypernode_levels(context, hard=True, **options).required) == leaves
    spine = hypernode_levels(context, hard=True, tier=3)
    assert domains(context, spine.required) == dict.fromkeys("abc", "spine")
    assert [level.name for level in spine.topology] == ["tier 3", "leaf"]
    assert domains(context, spine.topology[1]) == {**leaves, "c": "node c"}
    soft = hypernode_levels(context, hard=False, tier=3)
    assert (soft.required, domains(context, soft.preferred)) == (None, {**leaves, "c": "node c", "d": "node d"})
    with pytest.raises(Unschedulable, match="no HyperNode of tier 0 or lower"):
        hypernode_levels(context, hard=True, tier=0)
    with pytest.raises(CannotEvaluate, match="tierName 'core'"):
        hypernode_levels(context, hard=True, tier_name="core")


def test_hypernodes_follow_changes():
    context = context_of(*NODES, *UNEVEN)
    hypernode_levels(context, hard=True, tier=1)
    put(context.state, hypernode("leaf-1", 1, named("d")))
    assert domains(context, hypernode_levels(context, hard=True, tier=1).required) == {"d": "leaf-1", "b": "leaf-2"}
    put(context.state, a_node("b"))
    assert domains(context, hypernode_levels(context, hard=True, tier=1).required) == {"d": "leaf-1"}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (hypernode("other", 1, matching("a")), "node a is a member of both HyperNode leaf-1 and HyperNode other"),
        (hypernode("other", 2, named("leaf-1", "HyperNode")), "HyperNode leaf-1 is a member of both"),
        (hypernode("leaf-1", 1, named("spine", "HyperNode")), "cycle, leaf-1 in spine in leaf-1"),
    ],
)
def test_hypernodes_must_form_a_tree(extra, message):
    with pytest.raises(CannotEvaluate, match=message):
        hypernode_levels(context_of(*NODES, *UNEVEN, extra), hard=True, tier=1)


def test_a_pattern_that_would_backtrack_without_end_is_matched():
    context = context_of(a_node("a" * 62 + "b"), a_node("a" * 63), hypernode("leaf", 1, matching("^(a+)+$")))
    assert domains(context, hypernode_levels(context, hard=True).required) == {"a" * 63: "leaf"}


MALFORMED = {
    "spec.levels: is missing": kueue("t"),
    "spec.levels: has 'rack' twice": kueue("t", "rack", "rack"),
    "spec.levels: has 'block' twice": kai("t", block="", rack="block"),
    "spec.levels: has 17 entries": kueue("t", *(f"l{number}" for number in range(17))),
    "hostname before another level": kueue("t", "kubernetes.io/hostname", "rack"),
    "'a rack' is not a valid": kueue("t", "a rack"),
    "spec.tier: '1' is not an integer": hypernode("h", "1"),
    "'Pod' is not allowed": hypernode("h", 1, named("a", "Pod")),
    "selector: sets nothing": hypernode("h", 1, {"type": "Node"}),
    "'(' cannot be compiled": hypernode("h", 1, matching("(")),
    "pattern too large": hypernode("h", 1, matching(r"\pL{1000}")),
    "only members of type Node": hypernode("h", 2, labelled("HyperNode", a="b")),
    "did you mean topologyName": manifest(KUEUE, "ResourceFlavor", "f", spec={"topologyname": "t"}),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_objects_are_refused(message):
    with pytest.raises(InvalidInput) as raised:
        put(empty_state(), MALFORMED[message])
    assert message in str(raised.value)


CHANGES = {
    "another Topology": (kai("k", rack=""), True),
    "its levels": (kueue("t", "rack"), True),
    "its labels": ({**kueue("t", "block", "rack"), "metadata": {"name": "t", "labels": {"a": "b"}}}, False),
    "a node's level": (a_node("a", labels={"block": "b2", "rack": "r1", "pool": "old"}), True),
    "a node's other label": (a_node("a", labels={"block": "b1", "rack": "r1"}), False),
    "a new node": (a_node("e", labels={"block": "b1", "rack": "r1"}), False),
    "a HyperNode": (hypernode("leaf-2", 1), True),
    "a HyperNode's status": ({**UNEVEN[0], "status": {"nodeCount": 1}}, False),
}


@pytest.mark.parametrize(("change", "conflicts"), CHANGES.values(), ids=CHANGES)
def test_a_change_conflicts_with_the_placements_that_it_affects(change, conflicts):
    context = context_of(*NODES, *UNEVEN, kueue("t", "block", "rack"))
    find_levels(context, "rack")
    hypernode_levels(context, hard=True)
    with context.state.fork() as fork:
        put(context.state, change)
        written = write_set_of(fork.changes(), context.state)
    assert bool(context.reads & (written.checked | written.announced)) == conflicts
