"""The writes that the webhook has allowed for one pod, as it records them in the owner of the pod's reservation.

The webhook never learns whether a write that it allowed took effect, and the pod's next review may reach another copy.
That copy must not free what the write may still take. Each allowed write is therefore conditional on a resourceVersion,
and is recorded with it. Once the object has a later version, the write has either happened or never will.

Every allowed write replaces the reservation with a new one, and a reservation can be replaced only once. So a copy that
has missed another's record cannot act on it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_OWNER = "moorage-webhook"


@dataclass(frozen=True)
class AllowedWrites:
    binding: int = 0
    """The pod's resourceVersion for which a binding to the hold's node was allowed. Zero if none was."""
    claims: Mapping[str, int] = field(default_factory=dict)
    """By the pod's name for a claim: the claim's resourceVersion for which the held devices were allowed."""

    @classmethod
    def from_owner(cls, owner: str) -> AllowedWrites | None:
        """None if the reservation is not the webhook's."""
        if owner.partition(" ")[0] != _OWNER:
            return None
        binding = re.search(r" binding@([0-9]+)", owner)
        claims = {entry: int(version) for entry, version in re.findall(r" claim/([^ @]+)@([0-9]+)", owner)}
        return cls(int(binding[1]) if binding else 0, claims)

    def to_owner(self) -> str:
        """For example "moorage-webhook claim/gpu@812 binding@790"."""
        claims = [f"claim/{entry}@{version}" for entry, version in self.claims.items()]
        return " ".join([_OWNER, *claims, *([f"binding@{self.binding}"] if self.binding else [])])
