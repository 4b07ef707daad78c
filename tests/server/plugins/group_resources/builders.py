"""Annotated nodes and pods, and a plain model of what a sound assignment is."""

import itertools
import json
from collections import Counter

import msgspec

from moorage_server.model.base import Meta
from moorage_server.model.nodes import Node
from moorage_server.model.pods import NodeConstraints, Pod
from moorage_server.model.search_budget import SearchBudget
from moorage_server.plugins import group_resources

G = "resource/group/"


def _meta(name, namespace, info, key):
    text = info if isinstance(info, str) else json.dumps(info)
    return Meta(name, namespace, f"{namespace}/{name}".lstrip("/"), {}, {key: text})


def node_with(info, key=group_resources.ANNOTATION):
    return Node(_meta("n1", "", info, key), b"", {}, {})


def pod_with(info, key=group_resources.ANNOTATION, **spec):
    return Pod(_meta("web", "default", info, key), msgspec.msgpack.encode({"spec": spec}), (), NodeConstraints())


def named(amounts):
    return {G + name: amount for name, amount in amounts.items()}


def cards(count, within="", amount=1):
    return {f"{within}gpu/{index}/cards": amount for index in range(count)}


def offering(allocatable, **fields):
    """Names are given without their prefix."""
    info = {key: named(value) for key, value in {"allocatable": allocatable, **fields}.items()}
    return group_resources.node_groups(node_with(info))


def asking(init=None, **running):
    """A pod's annotation, from each container's requests."""
    sections = {"runningcontainer": running, "initcontainer": init or {}}
    return {
        key: {name: {"requests": named(amounts)} for name, amounts in part.items()} for key, part in sections.items()
    }


def fit(node, info, used=(), budget=None, **options):
    return group_resources.fit(
        node, used, group_resources.pod_groups(pod_with(info)), budget or SearchBudget(), **options
    )


def sources(answer):
    """A fit's assignment, without the prefix."""
    return {name: {k.removeprefix(G): v.removeprefix(G) for k, v in pairs} for name, pairs in answer.assignment}


def is_mask(name, scorers):
    return scorers.get(name, 0) == 2 or (not scorers.get(name) and name.split("/")[-1].lower().startswith("enum"))


def split_name(name):
    """The (type, index) pairs of a name, and its leaf."""
    parts, found = name.removeprefix(G).split("/"), []
    while len(parts) >= 3:
        found.append((parts.pop(0), parts.pop(0)))
    return found, "/".join(parts)


def requests_of(container):
    return {name: amount for name, amount in container.get("requests", {}).items() if name.startswith(G)}


def is_well_formed(node, container, mapping):
    """Whether a mapping keeps each request group inside one node group of its type, and meets every mask."""
    requests, group_of = requests_of(container), {}
    if set(mapping) != set(requests) or not set(mapping.values()) <= set(node["allocatable"]):
        return False
    if container.get("allocatefrom"):
        return all(container["allocatefrom"][request] == source for request, source in mapping.items())
    for request, source in mapping.items():
        (requested, requested_leaf), (offered_path, offered_leaf) = split_name(request), split_name(source)
        if requested_leaf != offered_leaf or [step[0] for step in requested] != [step[0] for step in offered_path]:
            return False
        for depth in range(1, len(requested) + 1):
            if group_of.setdefault(tuple(requested[:depth]), offered_path[:depth]) != offered_path[:depth]:
                return False
        offered, wanted, own = node["allocatable"][source], requests[request], container.get("scorer", {})
        tests = {is_mask(source, node.get("scorer", {})), *([is_mask(request, own)] if request in own else [])}
        if not all((not wanted or offered & wanted) if as_mask else wanted <= offered for as_mask in tests):
            return False
    return True


def peak(node, pod, mappings):
    """The most that the pod needs of each resource at any one time."""

    def need(section, name):
        total = Counter()
        for request, amount in requests_of(pod[section][name]).items():
            total[mappings[name][request]] += amount
        return total

    most = sum((need("runningcontainer", name) for name in pod["runningcontainer"]), Counter())
    for name in pod["initcontainer"]:
        most |= need("initcontainer", name)
    return {name: amount for name, amount in most.items() if not is_mask(name, node.get("scorer", {}))}


def is_sound(node, used, pod, mappings):
    containers = pod["runningcontainer"] | pod["initcontainer"]
    if not all(is_well_formed(node, container, mappings.get(name, {})) for name, container in containers.items()):
        return False
    taken = Counter(node.get("used", {})) + Counter(dict(used))
    return all(taken[name] + amount <= node["allocatable"][name] for name, amount in peak(node, pod, mappings).items())


def assignment_exists(node, pod):
    """By trying every one."""
    options = {}
    for name, container in (pod["runningcontainer"] | pod["initcontainer"]).items():
        requests = list(requests_of(container))
        like = [[s for s in node["allocatable"] if split_name(s)[1] == split_name(request)[1]] for request in requests]
        every = (dict(zip(requests, choice, strict=True)) for choice in itertools.product(*like))
        options[name] = [mapping for mapping in every if is_well_formed(node, container, mapping)]
    choices = itertools.product(*options.values())
    return any(is_sound(node, (), pod, dict(zip(options, choice, strict=True))) for choice in choices)
