"""Known gang markings that Moorage cannot read. Their pods are refused, since placing them could split a gang."""

from __future__ import annotations

from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate
from moorage_server.plugins.gangs.markings.base import MarkedGang, Marking

_OWNERS = {
    "grove.io/podgang": "Grove",
    "gang.scheduling.koordinator.sh/name": "Koordinator",
    "pod-group.scheduling.sigs.k8s.io": "early releases of coscheduling",
    "pod-group.scheduling.sigs.k8s.io/name": "early releases of coscheduling",
    "godel.bytedance.com/pod-group-name": "Godel",
    "armadaproject.io/gangId": "Armada",
}


class Unsupported(Marking):
    noun, key_prefix = "gang", "unsupported/"
    labels = annotations = tuple(_OWNERS)

    def gang_name(self, pod: Pod) -> str:
        key = _key_on(pod)
        return pod.meta.labels.get(key) or pod.meta.annotations.get(key, "")

    def read(self, gang: MarkedGang) -> None:
        key = _key_on(gang.sample)
        raise CannotEvaluate(
            f"{key} marks a gang of {_OWNERS[key]}, which Moorage cannot evaluate; "
            "use a supported marking instead, or set ignore_gang_markings"
        )


def _key_on(pod: Pod) -> str:
    return next(key for key in _OWNERS if key in pod.meta.labels or key in pod.meta.annotations)
