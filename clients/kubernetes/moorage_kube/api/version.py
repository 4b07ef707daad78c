"""Asks the API server which Kubernetes release it is, so that Moorage can give that release's answers."""

from __future__ import annotations

import re

from moorage_kube.api.client import Kubernetes, KubernetesError

# Providers add a suffix to the minor number, as in "36+".
_VERSION = re.compile(r"v?1\.([1-9][0-9]{0,2})(?![0-9])")


async def kubernetes_version(kube: Kubernetes) -> str | None:
    """Such as "1.36". If the API server emulates an older release, that one. None if it does not say."""
    try:
        info = await kube.get("/version")
    except KubernetesError as error:
        if error.code not in (403, 404):
            raise
        return None
    candidates = (
        f"{info.get('emulationMajor')}.{info.get('emulationMinor')}",
        f"{info.get('major')}.{info.get('minor')}",
        str(info.get("gitVersion")),
    )
    return next((f"1.{match[1]}" for match in map(_VERSION.match, candidates) if match), None)
