"""Lets a request keep the placements that a commit conflict did not touch.

Several server processes, the workers, decide at once and commit their results to one store. Conflict keys name what a
decision read and wrote, such as a node. The store refuses a commit if another has changed one of them meanwhile, and
the request then runs again.

A step is a part of a request that can be kept or decided again by itself: placing one pod, or one whole gang. It is
kept if none of its keys has changed, which is just when the store would have accepted a commit of that step alone.

A step that is decided again may come out differently. To the steps after it, that difference is like another worker's
commit, so its keys count as changed too.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from moorage_server.state import keys
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Change
from moorage_server.state.write_set import keys_of_difference, write_set_of


@dataclass(slots=True)
class Step:
    name: Hashable
    """Tells it from the request's other steps, and is the same in every attempt."""
    result: Any
    changes: Sequence[Change]
    reads: Set[str]
    """The conflict keys of what it relied on without changing it."""
    shared_reads: Set[str]
    """Further such keys, which the request read on behalf of several steps."""
    reusable: bool
    """False for a refusal. It has no conflict keys, since any change may have made room."""
    _checked: Set[str] | None = None
    """The conflict keys of its changes, once they have been worked out."""

    def still_holds(self, unchanged: Set[str], state: ClusterState) -> bool:
        if not (self.reusable and self.reads <= unchanged and self.shared_reads <= unchanged):
            return False
        if self._checked is None:
            self._checked = write_set_of(self.changes, state).checked
        return self._checked <= unchanged


class Steps:
    """The steps of one attempt at a request."""

    def __init__(self, state: ClusterState, earlier: Sequence[Step], unchanged: set[str]) -> None:
        """`unchanged` has the keys that are known not to have changed since the earlier steps. It shrinks in place."""
        self.taken: list[Step] = []
        self._state, self._unchanged = state, unchanged
        self._earlier = OrderedDict((step.name, step) for step in earlier)
        self._replaced: list[Change] = []
        """The changes of the earlier steps that have been passed over, until `add` accounts for them."""

    def keep(self, name: Hashable) -> Step | None:
        """Put the earlier step of this name back in the state, if it still holds. If not, decide it and call `add`."""
        while name in self._earlier:
            _, step = self._earlier.popitem(last=False)
            if step.name != name:
                self._note_difference(step.changes, ())
            elif step.still_holds(self._unchanged, self._state):
                for key, _, record in step.changes:
                    self._state.put(key, record)
                self.taken.append(step)
                return step
            else:
                self._replaced += step.changes
        return None

    def add(self, step: Step) -> None:
        """Record a step that has just been decided."""
        self.taken.append(step)
        replaced, self._replaced = self._replaced, []
        self._note_difference(replaced, step.changes)

    def _note_difference(self, earlier: Sequence[Change], now: Sequence[Change]) -> None:
        if self._earlier:
            # Each placed pod writes the key of the request's new reservation, which says nothing about the other steps.
            changed = keys_of_difference(earlier, now, self._state)
            self._unchanged -= {key for key in changed if not key.startswith(keys.reservation_key(""))}
