"""The ScaleUp RPC, which plans the cheapest nodes to add so that pods fit. PlanningService calls `scale_up`.

This module validates the request, calls the planner, and writes the plan into the response. A template describes a kind
of node that may be added, either as a copy of an existing node or by manifests. The demand is the pods to place.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import msgspec

from moorage.v1 import scale_up_pb2 as pb
from moorage_server.commit.clusters import Clusters
from moorage_server.manifests import read_expression, read_taint
from moorage_server.manifests.names import DNS_LABEL
from moorage_server.manifests.node_pools import read_node_pools
from moorage_server.model.base import KubeObject
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import is_label_key, is_label_value
from moorage_server.model.placement_policy import Policy
from moorage_server.model.pods import Pod
from moorage_server.model.requirements import Requirement, Requirements
from moorage_server.model.selectors import Taint
from moorage_server.planning.scale_up.nodes.templates import MAX_NAME_LENGTH, NewDomain, Template
from moorage_server.planning.scale_up.plan import DEFAULT_STARTUP_LIMIT, PlannedNode, ScaleUpPlan, plan_scale_up
from moorage_server.rpc.convert import requests, responses
from moorage_server.rpc.middleware.calls import ServerCall
from moorage_server.scheduler.assumed_objects import assuming
from moorage_server.scheduler.demand import Demand
from moorage_server.state import unreadable

_MAX_TEMPLATES = 256
_MAX_REQUIREMENTS = 100
_MAX_VALUES = 1000
_MAX_NEW_DOMAINS = 4
_MAX_PRICE = 1e15


def scale_up(clusters: Clusters, request: pb.ScaleUpRequest, call: ServerCall) -> pb.ScaleUpResponse:
    timer, demand = call.timer(), _demand(request)
    pools = read_node_pools(requests.documents(request.node_pools, "node_pools"))
    if pools and not request.templates:
        fix = "also give a template for each instance type, such as {name: m7i.large, capacity: {cpu: 2, memory: 8Gi}}"
        raise InvalidInput("templates", "a NodePool lacks node sizes", f"{fix}, or copy a node")
    templates = _templates(request.templates, are_sizes=bool(pools))
    limit = DEFAULT_STARTUP_LIMIT
    if request.HasField("startup_limit"):
        limit = requests.ttl(request.startup_limit, "startup_limit")
    cluster = clusters.get(request.cluster)
    operation = assuming(demand, lambda transaction: plan_scale_up(transaction, demand, templates, limit, pools))
    plan, position = cluster.read(operation, timer)
    response = pb.ScaleUpResponse(revision=position.revision, history=responses.history(position))
    responses.fill_answer(response, plan.decided, demand, request.demand.allocation_as_json)
    _fill_plan(response, plan)
    if templates[0].price is not None:
        response.cost = math.fsum(node.price for node in response.nodes)
        # When the plan is optimal, rounding may leave the lower bound slightly above the cost.
        response.lower_bound = response.cost if math.isclose(plan.lower_bound, response.cost) else plan.lower_bound
    return response


def _demand(request: pb.ScaleUpRequest) -> Demand:
    """Parses the demand. Without manifests it has no pods, and the planner takes the cluster's pending ones."""
    message = request.demand
    if message.manifests:
        demand = requests.demand(message)
    elif message.HasField("gang") or message.devices or message.what_if:
        fix = "give the pods that `gang`, `devices` or `what_if` are about"
        raise InvalidInput("demand.manifests", "there are none", fix)
    else:
        nodes = frozenset(message.nodes.names) if message.HasField("nodes") else None
        demand = Demand([], nodes=nodes, policy=requests.policy(message.policy, "demand.policy"))
        requests.add_scheduler_options(message, demand)
    if not message.policy:
        demand.policy = Policy.PACK
    return demand


def _templates(messages: Sequence[pb.NodeTemplate], are_sizes: bool) -> list[Template]:
    """The sizes of NodePools may share a name, since one instance type can be offered at several prices."""
    if not 0 < len(messages) <= _MAX_TEMPLATES:
        raise InvalidInput("templates", f"there are {len(messages):,}", f"give from 1 to {_MAX_TEMPLATES}")
    templates: list[Template] = []
    for index, message in enumerate(messages):
        field = f"templates[{index}]"
        try:
            template = _template(message)
        except InvalidInput as error:
            subject = f"{field}: {error.subject}" if error.subject else field
            raise InvalidInput(error.field, error.problem, error.fix, subject) from None
        if not are_sizes and any(other.name == template.name for other in templates):
            raise InvalidInput(f"{field}.name", f"{quote(template.name)} is taken", "give each template its own name")
        if message.HasField("price") != messages[0].HasField("price"):
            raise InvalidInput(f"{field}.price", "only some templates have a price", "give all of them one, or none")
        templates.append(template)
    return templates


def _template(message: pb.NodeTemplate) -> Template:
    if bool(message.copy) == bool(message.manifests):
        raise InvalidInput("copy", "a template is a copy or a description", "set either `copy` or `manifests`")
    reported, skipped = requests.observed_objects(message.manifests)
    objects = [each for each in reported if isinstance(each, KubeObject)]
    if skipped:
        problem = f"{quote(skipped[0].kind)} is not part of a node"
        raise InvalidInput("manifests", problem, "give only a Node, with its slices, CSINode and storage capacity")
    source = message.copy or next((each.meta.name for each in objects if each.kind == "Node"), "")
    name = message.name or re.sub(r"[^a-z0-9]+", "-", source)[:MAX_NAME_LENGTH].strip("-") or "node"
    if len(name) > MAX_NAME_LENGTH or not DNS_LABEL.matches(name):
        fix = f"use up to {MAX_NAME_LENGTH} lower-case letters, digits and '-'"
        raise InvalidInput("name", f"{quote(name)} is not a template's name", fix)
    if not 0 <= message.price <= _MAX_PRICE:
        raise InvalidInput("price", f"{message.price} is out of range", f"use from 0 to {_MAX_PRICE:g}")
    if len(message.requirements) > _MAX_REQUIREMENTS:
        raise InvalidInput(
            "requirements", f"there are {len(message.requirements):,}", f"give up to {_MAX_REQUIREMENTS}"
        )
    return Template(
        name,
        message.copy,
        objects,
        Requirements.all_of(_requirement(each, f"requirements[{i}]") for i, each in enumerate(message.requirements)),
        message.price if message.HasField("price") else None,
        message.max_count if message.HasField("max_count") else None,
        [_taint(each, f"taints[{index}]") for index, each in enumerate(message.taints)],
        _taint_keys(message.startup_taints, "startup_taints"),
        _taint_keys(message.status_taints, "status_taints"),
        _new_domains(message.new_domains),
    )


def _new_domains(messages: Sequence[pb.NewDomain]) -> tuple[NewDomain, ...]:
    if len(messages) > _MAX_NEW_DOMAINS:
        raise InvalidInput("new_domains", f"there are {len(messages):,}", f"give up to {_MAX_NEW_DOMAINS}")
    domains: dict[str, NewDomain] = {}
    for index, message in enumerate(messages):
        field = f"new_domains[{index}]"
        if not is_label_key(message.key) or message.key in domains:
            problem = "is there twice" if message.key in domains else "is not a label's key"
            raise InvalidInput(f"{field}.key", f"{quote(message.key)} {problem}", "give each level's node label once")
        if not message.max_nodes:
            raise InvalidInput(f"{field}.max_nodes", "is missing or 0", "say how many nodes one domain holds")
        domains[message.key] = NewDomain(message.key, message.max_nodes)
    return tuple(sorted(domains.values(), key=lambda domain: -domain.max_nodes))


def _taint_keys(keys: Sequence[str], field: str) -> frozenset[str]:
    for index, key in enumerate(keys):
        if not is_label_key(key):
            fix = "give the key alone, without a value or an effect"
            raise InvalidInput(f"{field}[{index}]", f"{quote(key)} is not a taint's key", fix)
    return frozenset(keys)


def _taint(text: str, field: str) -> Taint:
    """Parses a taint in the form that `kubectl taint` takes."""
    pair, _, effect = text.rpartition(":")
    key, _, value = pair.partition("=")
    if not key:
        raise InvalidInput(field, f"{quote(text)} is not a taint", "write key=value:Effect, or key:Effect")
    return read_taint({"key": key, "value": value, "effect": effect}, field)


def _requirement(message: pb.LabelRequirement, field: str) -> Requirement:
    if len(message.values) > _MAX_VALUES:
        raise InvalidInput(f"{field}.values", f"there are {len(message.values):,}", f"give up to {_MAX_VALUES:,}")
    for value in message.values:
        if not is_label_value(value):
            fix = "use up to 63 letters, digits, '-', '_' and '.'"
            raise InvalidInput(f"{field}.values", f"{quote(value)} is not a label's value", fix)
    expression = read_expression({"key": message.key, "operator": message.operator, "values": [*message.values]}, field)
    return Requirement.of(expression, message.min_values)


def _fill_plan(response: pb.ScaleUpResponse, plan: ScaleUpPlan) -> None:
    for node in plan.nodes:
        _fill_node(response.nodes.add(), node)
    for each in plan.upcoming:
        response.upcoming_nodes.add(name=each.name, template=each.template, waits_for=each.waits_for)
    for record in plan.unreadable_daemon_sets:
        skipped = response.skipped.add(reason=f"it cannot be read, so {unreadable.effect(record)}: {record.problem}")
        responses.fill_ref(skipped.object, record.kind, record.key, "")
    for unused in plan.unused:
        responses.fill_ref(response.skipped.add(reason=unused.reason).object, unused.kind, unused.name)
    for refusal in plan.refusals:
        message = response.refusals.add()
        for pod in refusal.pods:
            responses.fill_ref(message.pods.add(), Pod.kind, pod.meta.key, pod.meta.uid)
        for template, reasons in refusal.reasons.items():
            failures = message.templates.add(template=template).failures
            for reason in reasons:
                responses.fill_failure(failures.add(), reason)


def _fill_node(message: pb.PlannedNode, node: PlannedNode) -> None:
    message.name, message.template = node.name, node.template.name
    if node.template.price is not None:
        message.price = node.template.price
    message.labels.update(node.labels)
    message.new_domains.update(node.new_domains)
    min_values = {item.key: item.min_values for item in node.requirements}
    for part in node.requirements.expressions():
        message.requirements.add(
            key=part.key, operator=part.operator, values=part.values, min_values=min_values[part.key]
        )
    for decision in node.pods:
        responses.fill_ref(message.pods.add(), Pod.kind, decision.key, decision.uid)
    for manifest in node.manifests:
        message.manifests.add(text=msgspec.json.encode(manifest).decode())
