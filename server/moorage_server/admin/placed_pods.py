"""The pods that are on nodes, held or observed, and how firmly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from moorage_server.admin.contents import Contents
from moorage_server.admin.ledger import Standing, Taker
from moorage_server.model.base import same_uid
from moorage_server.model.pods import Pod
from moorage_server.state.records import Hold, Phase


class Tenant(NamedTuple):
    taker: Taker
    pod: Pod
    node: str
    hold: Hold | None
    """A bound pod may have one too, for what has not been observed yet."""

    @property
    def is_bound(self) -> bool:
        return self.hold is None or self.hold.phase is Phase.BOUND


def tenants_of(contents: Contents) -> Iterator[Tenant]:
    victims: defaultdict[str, list[str]] = defaultdict(list)
    for hold in contents.holds:
        for victim in hold.victims if not hold.displaced else ():
            victims[victim.key].append(victim.uid)

    def taker(noun: str, pod: Pod, standing: Standing) -> Taker:
        meta = pod.meta
        is_victim = any(same_uid(uid, meta.uid) for uid in victims.get(meta.key, ()))
        name = f"{noun} {meta.key}" + f" ({meta.uid})" * bool(meta.uid and noun != "pod")
        return Taker(name, Standing.VICTIM if is_victim else standing)

    given_way = {hold.pod.meta.key: hold for hold in contents.holds if hold.phase is Phase.BOUND}
    for key, pod in contents.objects(Pod).items():
        if pod.node and not pod.finished:
            yield Tenant(taker("pod", pod, Standing.OBSERVED), pod, pod.node, given_way.get(key))
    for hold in contents.holds:
        if hold.phase is not Phase.BOUND:
            standing = Standing.DISPLACED if hold.displaced else Standing.PROMISED
            yield Tenant(taker("the hold of", hold.pod, standing), hold.pod, hold.node, hold)
