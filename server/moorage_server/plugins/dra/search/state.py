"""What the units taken so far leave open."""

from __future__ import annotations

from moorage_server.plugins.dra.search.layout import Demand, Layout, bits, union


class State:
    __slots__ = ("barred", "common", "holds", "layout", "left", "paid", "sizes", "spent", "taken")

    def __init__(self, layout: Layout, source: State | None = None) -> None:
        """The state before anything is taken, or a copy of `source`."""
        self.layout = layout
        self.left: list[int] = (source.left if source else layout.stocks).copy()
        self.taken: int = source.taken if source else 0
        """Unshareable units."""
        self.holds: dict[tuple[int, bool], int] = source.holds.copy() if source else {}
        """The same by (claim, admin access). Kept only if some request has admin access."""
        self.paid: int = source.paid if source else 0
        """Shareable units whose counters are charged."""
        self.spent: int = source.spent if source else 0
        """Units whose counters do not suffice."""
        self.common: dict[int, int] = source.common.copy() if source else {}
        """The values that each match constraint can still settle on."""
        self.barred: dict[int, int] = source.barred.copy() if source else {}
        """The units that each distinct constraint rules out."""
        self.sizes: dict[int, int] = source.sizes.copy() if source else {}
        """Devices by claim. Kept only for large claims."""
        if source is None:
            for counter in range(len(layout.drawers)):
                self._draw(counter, 0)

    def copy(self) -> State:
        return State(self.layout, self)

    def key(self, mask: int) -> tuple[int, ...]:
        """All that the state says of the units' stocks."""
        return self.paid & mask, *[self.left[stock] for stock in self.layout.stocks_of(mask)]

    def values(self, match: int) -> int:
        return self.common.get(match, self.layout.attributes[match].all_values)

    def allowed(self, demand: Demand, mask: int) -> int:
        """The units of `mask` that the demand could take next."""
        layout = self.layout
        mask &= ~((self._closed_to(demand) if layout.has_admin else self.taken) | self.spent)
        for number in demand.matches:
            mask &= layout.attributes[number].cover(self.values(number))
        for number in demand.distincts:
            mask &= layout.attributes[number].present & ~self.barred.get(number, 0)
        if demand.needs:
            left, needs, rooms = self.left, layout.needs[demand.needs], layout.rooms
            for unit in bits(mask & layout.shareable):
                for stock, amount in enumerate(needs.get(unit, ()), rooms[unit].start):
                    if amount > left[stock]:
                        mask &= ~(1 << unit)
        return mask

    def _closed_to(self, demand: Demand) -> int:
        """Two claims can have one unit only if the later of them has admin access."""
        return union(
            units
            for (claim, admin), units in self.holds.items()
            if claim == demand.claim or not (admin if claim > demand.claim else demand.admin)
        )

    def take(self, demand: Demand, unit: int) -> None:
        """The unit must be allowed."""
        layout, bit = self.layout, 1 << unit
        layout.meter.steps += 1
        draws = () if self.paid & bit else layout.draws[unit]
        if layout.shareable & bit:
            self.paid |= bit
            for stock, amount in layout.share(demand.needs, unit):
                self.left[stock] -= amount
        else:
            self.taken |= bit
            if layout.has_admin:
                self.holds[demand.claim, demand.admin] = self.holds.get((demand.claim, demand.admin), 0) | bit
        for counter, amount in draws:
            self._draw(counter, amount)
        for number in demand.matches:
            self.common[number] = self.values(number) & layout.attributes[number].values[unit]
        for number in demand.distincts:
            attribute = layout.attributes[number]
            self.barred[number] = self.barred.get(number, 0) | attribute.cover(attribute.values[unit])
        if demand.claim in layout.large_claims:
            self.sizes[demand.claim] = self.sizes.get(demand.claim, 0) + 1

    def _draw(self, counter: int, amount: int) -> None:
        self.left[counter] = left = self.left[counter] - amount
        if left < self.layout.largest_draws[counter]:
            for unit, wanted in self.layout.drawers[counter]:
                if wanted > left:
                    self.spent |= 1 << unit
            self.spent &= ~self.paid
