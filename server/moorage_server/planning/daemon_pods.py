"""Recognises the pods that come with their node. A drain does not move them, and scale-up adds no node for them."""

from __future__ import annotations

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.policies import DaemonSet


def is_daemon_pod(pod: Pod) -> bool:
    """Whether the pod belongs to a DaemonSet, or is a static pod."""
    controller = owner.kind if (owner := pod.meta.controller) else ""
    return controller in (DaemonSet.kind, Node.kind) or "kubernetes.io/config.mirror" in pod.meta.annotations
