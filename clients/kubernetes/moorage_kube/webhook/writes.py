"""Reads an AdmissionReview, and finds the write in it that gives something out: a binding, or a claim's allocation."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated

import msgspec

from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.client import Json

# Names become parts of API paths, so they must not have a slash.
_NAME_PATTERN = r"^[a-z0-9][-.a-z0-9]{0,252}\Z"
_Name = Annotated[str, msgspec.Meta(pattern=_NAME_PATTERN)]
_BINDINGS = (("", "pods", "binding"), ("", "bindings", ""))
_CLAIM_STATUS = ("resource.k8s.io", "resourceclaims", "status")

PROBE_ANNOTATION = "moorage/probe-for-plan"
"""On the dry run of a binding, it asks whether the webhook would hand over the places of this reservation."""
PROBE_STATUS = 423
"""The answer yes. It is HTTP's Locked, with which the API server itself never answers."""


class _Resource(msgspec.Struct):
    resource: str
    group: str = ""


class _Options(msgspec.Struct, rename="camel"):
    field_manager: str = ""


class Request(msgspec.Struct, rename="camel"):
    """The parts of an AdmissionRequest that the webhook reads."""

    uid: str
    resource: _Resource
    sub_resource: str = ""
    namespace: str = ""
    dry_run: bool = False
    object: Json | None = None
    old_object: Json | None = None
    options: _Options | None = None

    @property
    def field_manager(self) -> str:
        return self.options.field_manager if self.options else ""


class Review(msgspec.Struct):
    request: Request


@dataclass(frozen=True)
class BindingWrite:
    pod: ObjectRef
    """Its UID is empty unless the binding is only for the pod with that UID."""
    node: str
    versions: frozenset[str]
    """The write fails unless the pod's resourceVersion equals each of these."""
    probed_plan: str = ""
    """The value of PROBE_ANNOTATION."""

    def __str__(self) -> str:
        return f"the binding of pod {self.pod.namespace}/{self.pod.name} to {self.node}"


@dataclass(frozen=True)
class AllocationWrite:
    claim: ObjectRef
    allocation: Json
    consumer: ObjectRef | None
    """The pod that the claim is reserved for, if it is for a pod."""
    versions: frozenset[str]
    """The write fails, or is reviewed again, unless the claim's resourceVersion equals each of these."""

    def __str__(self) -> str:
        return f"the allocation of claim {self.claim.namespace}/{self.claim.name}"


Write = BindingWrite | AllocationWrite


class _Metadata(msgspec.Struct, rename="camel"):
    name: _Name
    uid: str = ""
    resource_version: str = ""
    annotations: dict[str, str] | None = None


class _Target(msgspec.Struct):
    name: str


class _Binding(msgspec.Struct):
    metadata: _Metadata
    target: _Target


class _Consumer(msgspec.Struct, rename="camel"):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class _ClaimStatus(msgspec.Struct, rename="camel"):
    allocation: Json | None = None
    reserved_for: tuple[_Consumer, ...] = ()


class _Claim(msgspec.Struct):
    metadata: _Metadata
    status: _ClaimStatus = msgspec.field(default_factory=_ClaimStatus)


def write_of(request: Request) -> Write | None:
    """None for a write that gives nothing out. Raises msgspec.ValidationError if the object is malformed."""
    target = request.resource.group, request.resource.resource, request.sub_resource
    if target in _BINDINGS:
        return _binding_write(request)
    return _allocation_write(request) if target == _CLAIM_STATUS else None


def _binding_write(request: Request) -> BindingWrite:
    binding = msgspec.convert(request.object, _Binding)
    # Only the subresource takes the UID as a precondition.
    uid = binding.metadata.uid if request.sub_resource else ""
    pod = ObjectRef(namespace=msgspec.convert(request.namespace, _Name), name=binding.metadata.name, uid=uid)
    plan = (binding.metadata.annotations or {}).get(PROBE_ANNOTATION, "") if request.dry_run else ""
    return BindingWrite(pod, binding.target.name, _versions(binding.metadata), plan)


def _allocation_write(request: Request) -> AllocationWrite | None:
    old, new = msgspec.convert(request.old_object, _Claim), msgspec.convert(request.object, _Claim)
    # An allocation can only be set and cleared. Further pods of a shared claim are checked when they are bound.
    if new.status.allocation is None or old.status.allocation is not None:
        return None
    namespace = msgspec.convert(request.namespace, _Name)
    pods = (
        ObjectRef(namespace=namespace, name=each.name, uid=each.uid)
        for each in new.status.reserved_for
        if (each.api_group, each.resource) == ("", "pods") and re.match(_NAME_PATTERN, each.name)
    )
    claim = ObjectRef(namespace=namespace, name=old.metadata.name, uid=old.metadata.uid)
    return AllocationWrite(claim, new.status.allocation, next(pods, None), _versions(old.metadata, new.metadata))


def _versions(*objects: _Metadata) -> frozenset[str]:
    return frozenset(each.resource_version for each in objects if each.resource_version)
