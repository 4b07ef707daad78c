"""Lists the fields of a pod's spec at every depth, up to Kubernetes 1.38, and how Moorage treats them.

The pod reader reports any other field as unsupported, so that a new scheduling constraint is never silently ignored.
Each release adds fields and values, often deep inside a securityContext or a volume, that only some nodes can honour.
Such a node lists a feature in its status.declaredFeatures, and the tables here say which one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum


class Treatment(StrEnum):
    EVALUATED = "evaluated"
    """Moorage takes the field into account."""
    IRRELEVANT = "irrelevant"
    """kube-scheduler's placement does not depend on it."""


_EVALUATED = (
    "affinity", "containers", "ephemeralContainers", "hostNetwork", "hostUsers", "initContainers", "nodeName",
    "nodeSelector", "overhead", "podNetwork", "preemptionPolicy", "priority", "priorityClassName", "resourceClaims",
    "resources", "runtimeClassName", "schedulerName", "schedulingGates", "schedulingGroup", "securityContext",
    "tolerations", "topologySpreadConstraints", "volumes", "workloadRef",
)  # fmt: skip
_IRRELEVANT = (
    "activeDeadlineSeconds", "automountServiceAccountToken", "dnsConfig", "dnsPolicy", "enableServiceLinks",
    "evictionResponders", "hostAliases", "hostIPC", "hostPID", "hostname", "hostnameOverride", "imagePullSecrets",
    "os", "readinessGates", "restartPolicy", "serviceAccount", "serviceAccountName", "setHostnameAsFQDN",
    "shareProcessNamespace", "subdomain", "terminationGracePeriodSeconds",
)  # fmt: skip

POD_SPEC_FIELDS: Mapping[str, Treatment] = {
    **dict.fromkeys(_EVALUATED, Treatment.EVALUATED),
    **dict.fromkeys(_IRRELEVANT, Treatment.IRRELEVANT),
}

SCRUBBED_CONTAINER_FIELDS = frozenset(
    {"env", "envFrom", "command", "args", "livenessProbe", "readinessProbe", "startupProbe", "lifecycle"}
)
"""These may hold secrets, so they are removed before a pod is stored."""


@dataclass(frozen=True, slots=True)
class Needs:
    """A field that needs this feature of the node whenever it is set."""

    feature: str


@dataclass(frozen=True, slots=True)
class OneOf:
    """A field with a fixed set of values. Any other is unsupported, since a later release may give it a meaning."""

    plain: tuple[str, ...]
    features: Mapping[str, str]
    """The other values, each with the feature that it needs."""


Schema = Mapping[str, "Schema | Needs | OneOf | None"]
"""The fields of a mapping, or of each mapping in a list. None is a plain value, or a part that has its own reader."""


def _fields(plain: str, **others: Schema | Needs | OneOf) -> Schema:
    return {**dict.fromkeys(plain.split()), **others}


_NAME = _fields("name")
_PROFILE = _fields("type localhostProfile")
# A pod's and a container's fields are accepted in both places. Manifests often mix them up, and none limits placement.
_SECURITY_CONTEXT = _fields(
    "allowPrivilegeEscalation fsGroup fsGroupChangePolicy privileged procMount readOnlyRootFilesystem runAsGroup "
    "runAsNonRoot runAsUser seLinuxChangePolicy supplementalGroups supplementalGroupsPolicy",
    appArmorProfile=_PROFILE,
    capabilities=_fields("add drop"),
    seLinuxOptions=_fields("user role type level"),
    seccompProfile=_fields(
        "localhostProfile",
        type=OneOf(("Localhost", "RuntimeDefault", "Unconfined"), {"OCI": "SecurityProfileOCI"}),
        oci=_fields("ref", baseProfile=_PROFILE),
    ),
    sysctls=_fields("name value"),
    windowsOptions=_fields("gmsaCredentialSpec gmsaCredentialSpecName hostProcess runAsUserName"),
)
_VOLUME_MOUNT = _fields(
    "name mountPath mountPropagation readOnly recursiveReadOnly subPath subPathExpr",
    bindMountOptions=Needs("VolumeBindMountOptions"),
)
PLAIN_MOUNT_FIELDS = frozenset(name for name, rule in _VOLUME_MOUNT.items() if rule is None)
"""An entry of volumeMounts that has only these fields does not affect placement."""

_CONTAINER = _fields(
    "name image imagePullPolicy ports resources restartPolicy stdin stdinOnce terminationMessagePath "
    "terminationMessagePolicy tty workingDir " + " ".join(sorted(SCRUBBED_CONTAINER_FIELDS)),
    hostCgroupNamespace=Needs("CgroupNamespacesSupport"),
    resizePolicy=_fields("resourceName restartPolicy"),
    restartPolicyRules=_fields(
        "",
        action=OneOf(("Restart",), {"RestartAllContainers": "RestartAllContainersOnContainerExits"}),
        exitCodes=_fields("operator values"),
    ),
    securityContext={**_SECURITY_CONTEXT, "cgroupOptions": _fields("", mountMode=Needs("CgroupOptions"))},
    volumeDevices=_fields("name devicePath"),
    volumeMounts=_VOLUME_MOUNT,
)

POD_SPEC: Schema = _fields(
    " ".join((*_EVALUATED, *_IRRELEVANT)),
    containers=_CONTAINER,
    dnsConfig=_fields("nameservers searches", options=_fields("name value")),
    ephemeralContainers={**_CONTAINER, "targetContainerName": None},
    evictionResponders=_fields("name priority"),
    hostAliases=_fields("ip hostnames"),
    imagePullSecrets=_NAME,
    initContainers=_CONTAINER,
    os=_NAME,
    podNetwork=OneOf(("Default",), {"Isolated": "NetworkIsolatedPods"}),
    readinessGates=_fields("conditionType"),
    schedulingGates=_NAME,
    securityContext=_SECURITY_CONTEXT,
)

_KEYS = _fields("key path mode user")
_DOWNWARD_API_FILES = _fields(
    "path mode user",
    fieldRef=_fields("apiVersion fieldPath"),
    resourceFieldRef=_fields("containerName divisor resource"),
)
_PROJECTION = _fields(
    "",
    clusterTrustBundle=_fields("name labelSelector optional path signerName user"),
    configMap=_fields("name optional", items=_KEYS),
    downwardAPI=_fields("", items=_DOWNWARD_API_FILES),
    podCertificate=_fields(
        "certificateChainPath credentialBundlePath keyPath maxExpirationSeconds signerName user userAnnotations",
        keyType=OneOf(
            ("RSA3072", "RSA4096", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"),
            dict.fromkeys(("MLDSA44", "MLDSA65", "MLDSA87"), "PodCertificateMLDSA"),
        ),
    ),
    secret=_fields("name optional", items=_KEYS),
    serviceAccountToken=_fields("audience expirationSeconds path user"),
)
CLAIM_SPEC = _fields(
    "accessModes selector storageClassName volumeAttributesClassName volumeMode volumeName",
    dataSource=_fields("apiGroup kind name"),
    dataSourceRef=_fields("apiGroup kind name namespace"),
    # Older releases had `claims` here, and ignored it.
    resources=_fields("claims limits requests"),
)
VOLUME: Schema = _fields(
    # Kubernetes has frozen the vendors' in-tree sources, so they gain no fields.
    "name awsElasticBlockStore azureDisk azureFile cephfs cinder fc flexVolume flocker gcePersistentDisk gitRepo "
    "glusterfs iscsi photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume",
    configMap=_fields("name defaultMode defaultUser optional", items=_KEYS),
    csi=_fields("driver fsType readOnly volumeAttributes", nodePublishSecretRef=_NAME),
    downwardAPI=_fields("defaultMode defaultUser", items=_DOWNWARD_API_FILES),
    emptyDir=_fields("medium mode sizeLimit"),
    ephemeral=_fields("", volumeClaimTemplate=_fields("metadata", spec=CLAIM_SPEC)),
    hostPath=_fields("path type"),
    image=_fields("pullPolicy reference"),
    nfs=_fields("path readOnly server"),
    persistentVolumeClaim=_fields("claimName readOnly"),
    projected=_fields("defaultMode defaultUser", sources=_PROJECTION),
    secret=_fields("secretName defaultMode defaultUser optional", items=_KEYS),
)
