import pytest

from moorage_server.model.base import Meta
from moorage_server.model.node_selection import matches_node_constraints, selects, term_matches, term_requirements
from moorage_server.model.nodes import Node
from moorage_server.model.pods import NodeConstraints
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm

NODE = Node(
    Meta("n1", "", "n1", {"pool": "gpu", "cores": "16", "blank": "", "kubernetes.io/os": "linux"}, {}), b"", {}, {}
)


def term(*labels, fields=()):
    def parse(texts):
        return tuple(Expression(key, operator, tuple(values)) for key, operator, *values in map(str.split, texts))

    return NodeSelectorTerm(parse(labels), parse(fields))


TERMS = {
    "every expression holds": (term("pool In cpu gpu", "cores Gt 8", "cores Lt 17", "blank Exists"), True),
    "one expression fails": (term("pool In gpu", "cores Gt 16"), False),
    "NotIn matches a node that lacks the label": (term("team NotIn a"), True),
    "a bound needs the label": (term("team Lt 5"), False),
    "a bound needs an integer": (term("pool Gt 0"), False),
    "old label names are not translated": (term("beta.kubernetes.io/os In linux"), False),
    "the node's name": (term(fields=["metadata.name In n1"]), True),
    "any name but the node's": (term("pool In gpu", fields=["metadata.name NotIn n1"]), False),
    "another field reads as empty": (term(fields=["spec.podCIDR NotIn x"]), True),
}


@pytest.mark.parametrize(("term", "want"), TERMS.values(), ids=TERMS.keys())
def test_term_matches(term, want):
    assert term_matches(term, NODE) == want


TERMS_THAT_MATCH_NOTHING = {
    "empty": term(),
    "a contradiction": term("pool In a", "pool In b"),
    "NotIn without values": term("team NotIn"),
    "Exists with values": term("pool Exists gpu"),
    "an unknown operator": term("pool Is gpu"),
    "a bound that is no integer": term("cores Gt 1.5"),
    "a negative bound, which is no label value": term("cores Gt -1"),
    "an invalid value": term("pool In gpu a/b"),
    "an invalid key": term("a/b/c DoesNotExist"),
    "two names": term(fields=["metadata.name In n1 n2"]),
    "Exists on a field": term(fields=["metadata.name Exists"]),
    "a value in another field": term(fields=["spec.podCIDR In x"]),
}


@pytest.mark.parametrize("broken", TERMS_THAT_MATCH_NOTHING.values(), ids=TERMS_THAT_MATCH_NOTHING.keys())
def test_a_term_that_matches_nothing_leaves_the_others_alone(broken):
    assert term_requirements(broken) is None
    assert not selects(NodeSelector((broken,)), NODE)
    assert selects(NodeSelector((broken, term("pool In gpu"))), NODE)


def test_any_term_of_a_node_affinity_can_match():
    assert selects(NodeSelector((term("pool In a"), term("pool In b"), term("pool In gpu"))), NODE)


CONSTRAINTS = {
    "no wishes": (NodeConstraints(), True),
    "both hold": (NodeConstraints((("pool", "gpu"),), NodeSelector((term("cores Gt 1"),))), True),
    "only the selector holds": (NodeConstraints((("pool", "gpu"),), NodeSelector((term("cores Lt 1"),))), False),
    "only the affinity holds": (NodeConstraints((("pool", "cpu"),), NodeSelector((term("cores Gt 1"),))), False),
    "an empty value needs the label": (NodeConstraints((("team", ""),)), False),
    "required affinity without terms": (NodeConstraints(required=NodeSelector(())), False),
    "a preference is not required": (NodeConstraints(preferred=((100, term("pool In cpu")),)), True),
}


@pytest.mark.parametrize(("constraints", "want"), CONSTRAINTS.values(), ids=CONSTRAINTS.keys())
def test_node_selector_and_affinity_together(constraints, want):
    assert matches_node_constraints(constraints, NODE) == want
