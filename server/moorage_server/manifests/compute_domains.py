"""Reads NVIDIA's ComputeDomain, which joins the pods of one job by multi-node NVLink.

NVIDIA's controller creates a ResourceClaimTemplate for each ComputeDomain, and the job's pods name that template. A
file with both is complete for `kubectl apply`, so this module predicts the template.
"""

from __future__ import annotations

from moorage_server.manifests.fields import Fields
from moorage_server.manifests.objects import Skipped, read_object
from moorage_server.model.base import Value
from moorage_server.model.claims import ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput

_API_GROUP = "resource.nvidia.com"
_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"


class ComputeDomain(Value, frozen=True):
    template: ResourceClaimTemplate
    """Asks for one channel. It lacks the real template's opaque configuration, which needs the domain's UID."""


def is_compute_domain(identity: Skipped) -> bool:
    return (identity.api_version.partition("/")[0], identity.kind) == (_API_GROUP, "ComputeDomain")


def read_compute_domain(root: Fields, identity: Skipped) -> ComputeDomain | None:
    """None if the object is of another kind, or is a ComputeDomain without a channel."""
    if not is_compute_domain(identity) or not root.child("spec").has("channel"):
        return None
    reference = root.child("spec").child("channel").child("resourceClaimTemplate")
    request = {"name": "channel", "exactly": {"deviceClassName": _CHANNEL_CLASS}}
    manifest = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": ResourceClaimTemplate.kind,
        "metadata": {"name": reference.required_text("name"), "namespace": identity.namespace},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    try:
        template = read_object(manifest)
    except InvalidInput as error:
        # The error must name the field that the caller wrote. The namespace has the same path in both objects.
        field = error.field if error.field == "metadata.namespace" else f"{reference.path()}.name"
        raise InvalidInput(field, error.problem, error.fix) from None
    assert isinstance(template, ResourceClaimTemplate)
    return ComputeDomain(template)
