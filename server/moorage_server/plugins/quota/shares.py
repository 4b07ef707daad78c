"""Kueue's dominant resource share, which says how much a ClusterQueue or cohort borrows for its weight."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from math import inf

from moorage_server.model.quantity import NANO
from moorage_server.plugins.quota.accounts import Account


@dataclass(frozen=True, order=True, slots=True)
class Share:
    """Shares compare exactly. The lowest is admitted first, and the highest is preempted first."""

    is_infinite: bool = False
    """It borrows at weight zero. Among such shares, `thousandths` is not weighted."""
    thousandths: Fraction = Fraction(0)
    resource: str = field(default="", compare=False)
    """The resource of which it borrows the largest part. Empty if it borrows none."""

    @property
    def value(self) -> float:
        """Kueue shows this rounded up."""
        return inf if self.is_infinite else float(self.thousandths)


NO_SHARE = Share()


def share_of(account: Account) -> Share:
    """For the share that it would have with a workload, charge that to its queue first: see `QueueAccount.charged`."""
    if account.parent is None:
        return NO_SHARE
    borrowed: Counter[str] = Counter()
    for key, used in account.used.items():
        if (over := used - account.total.get(key, 0)) > 0:
            borrowed[key[1]] += over
    if not borrowed:
        return NO_SHARE
    lendable, part, dominant = account.parent.lendable, Fraction(0), ""
    for resource, amount in sorted(borrowed.items()):
        if lendable[resource] and (own := Fraction(1000 * amount, lendable[resource])) > part:
            part, dominant = own, resource
    weight = account.spec.weight if account.spec else NANO
    return Share(False, part * NANO / weight, dominant) if weight else Share(True, part, dominant)
