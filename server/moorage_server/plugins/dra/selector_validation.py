"""Rejects an object whose CEL device selectors do not compile, as the API server would.

The DynamicResources plugin calls this for each object that is sent to Moorage.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from moorage_server.model.base import KubeObject
from moorage_server.model.claims import ClaimSpec, DeviceClass, ResourceClaim, ResourceClaimTemplate
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.slices import DeviceTaintRule
from moorage_server.plugins.dra.cel import SelectorInvalid, compile_selector


def validate_selectors(obj: KubeObject) -> None:
    """Raises InvalidInput, with the path of the first expression that does not compile."""
    if isinstance(obj, ResourceClaim):
        _validate_claim(obj.spec, "spec")
    elif isinstance(obj, ResourceClaimTemplate):
        _validate_claim(obj.spec, "spec.spec")
    elif isinstance(obj, DeviceClass):
        _compile_all(obj.selectors, "spec")
    elif isinstance(obj, DeviceTaintRule):
        _compile_all(obj.selectors, "spec.deviceSelector")


@lru_cache(maxsize=1024)
def _validate_claim(spec: ClaimSpec, path: str) -> None:
    for index, request in enumerate(spec.requests):
        for rank, alternative in enumerate(request.alternatives):
            field = f"firstAvailable[{rank}]" if request.prioritised else "exactly"
            _compile_all(alternative.selectors, f"{path}.devices.requests[{index}].{field}")


def _compile_all(expressions: Sequence[str], path: str) -> None:
    for index, expression in enumerate(expressions):
        try:
            compile_selector(expression)
        except SelectorInvalid as error:
            problem = f"{quote(expression)} does not compile: {error}"
            raise InvalidInput(f"{path}.selectors[{index}].cel.expression", problem, "correct the expression") from None
