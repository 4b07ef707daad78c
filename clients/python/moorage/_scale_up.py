"""Builds the request of ScaleUp, once for both clients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from google.protobuf import json_format

from moorage import _arguments as arguments
from moorage._arguments import DemandOptions, Seconds
from moorage._calls import Call
from moorage._errors import InvalidArgument
from moorage._manifests import Manifests, sources, to_message
from moorage.v1.scale_up_pb2 import NodeTemplate, ScaleUpRequest, ScaleUpResponse

Template = NodeTemplate | Mapping[str, Any]
"""A mapping has the message's fields. Its `manifests` are anything that `apply` takes."""


def scale_up(
    manifests: Manifests | None = None,
    *,
    templates: Template | Iterable[Template],
    startup_limit: Seconds | None = None,
    **options: Unpack[DemandOptions],
) -> Call[ScaleUpResponse]:
    """Says which nodes to add for the pods or, with None, for the cluster's pending ones. Nothing is changed."""
    texts = [] if manifests is None else sources(manifests)
    if manifests is not None and not texts:
        raise InvalidArgument("manifests: is empty; give some pods, or pass None for the cluster's pending ones")
    listed = [templates] if isinstance(templates, Mapping | NodeTemplate) else templates
    request = ScaleUpRequest(
        demand=arguments.demand(texts, **options),
        templates=[node_template(each, f"templates[{index}]") for index, each in enumerate(listed)],
        startup_limit=arguments.duration("startup_limit", startup_limit),
    )
    return Call(request, ScaleUpResponse, texts)


def node_template(given: object, field: str) -> NodeTemplate:
    if isinstance(given, NodeTemplate):
        return given
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{field}: a {type(given).__name__} is not a template; give its fields, such as `copy`")
    if "kind" in given:
        raise InvalidArgument(f"{field}: it is a manifest, not a template; put a Node and its slices under `manifests`")
    fields = dict(given)
    described = sources(fields.pop("manifests", None) or ())
    try:
        template = json_format.ParseDict(fields, NodeTemplate())
    except (json_format.ParseError, TypeError, OverflowError) as error:
        raise InvalidArgument(f"{field}: {' '.join(str(error).split())[:400]}") from error
    template.manifests.extend(map(to_message, described))
    return template
