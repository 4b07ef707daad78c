"""Lists every field of a pod's spec and of a container, up to Kubernetes 1.36, and how Moorage treats it.

The pod reader reports any other field as unsupported, so that a new scheduling constraint is never silently ignored.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum


class Treatment(StrEnum):
    EVALUATED = "evaluated"
    """Moorage takes the field into account."""
    IRRELEVANT = "irrelevant"
    """kube-scheduler's placement does not depend on it."""
    REFUSED = "refused"
    """Moorage cannot evaluate it. It goes into `Pod.unsupported`, like any field that is not listed here."""


_EVALUATED = (
    "affinity", "containers", "hostNetwork", "hostUsers", "initContainers", "nodeName", "nodeSelector", "overhead",
    "preemptionPolicy", "priority", "priorityClassName", "resourceClaims", "resources", "runtimeClassName",
    "schedulerName", "schedulingGates", "schedulingGroup", "tolerations", "topologySpreadConstraints", "volumes",
)  # fmt: skip
_IRRELEVANT = (
    "activeDeadlineSeconds", "automountServiceAccountToken", "dnsConfig", "dnsPolicy", "enableServiceLinks",
    "ephemeralContainers", "hostAliases", "hostIPC", "hostPID", "hostname", "hostnameOverride",
    "imagePullSecrets", "os", "readinessGates", "restartPolicy", "securityContext", "serviceAccount",
    "serviceAccountName", "setHostnameAsFQDN", "shareProcessNamespace", "subdomain", "terminationGracePeriodSeconds",
)  # fmt: skip

POD_SPEC_FIELDS: Mapping[str, Treatment] = {
    **dict.fromkeys(_EVALUATED, Treatment.EVALUATED),
    **dict.fromkeys(_IRRELEVANT, Treatment.IRRELEVANT),
    "workloadRef": Treatment.REFUSED,
}

SCRUBBED_CONTAINER_FIELDS = frozenset(
    {"env", "envFrom", "command", "args", "livenessProbe", "readinessProbe", "startupProbe", "lifecycle"}
)
"""These may hold secrets, so they are removed before a pod is stored."""
CONTAINER_FIELDS = SCRUBBED_CONTAINER_FIELDS | {
    "name", "image", "workingDir", "ports", "resources", "resizePolicy", "restartPolicy", "restartPolicyRules",
    "volumeMounts", "volumeDevices", "terminationMessagePath", "terminationMessagePolicy", "imagePullPolicy",
    "securityContext", "stdin", "stdinOnce", "tty",
}  # fmt: skip
