"""A batch: the requests that share one commit to the store, and what is known of their earlier attempts.

Conflict keys name what a commit read and wrote, so that the store can reject one that was decided on outdated data. The
requests then run again, in the same order, and keep the steps (placements) whose keys have not changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from moorage_server.commit.timer import Timer, TimeSliceExceeded
from moorage_server.model.call_errors import CallRefused, Contended
from moorage_server.model.errors import InvalidInput
from moorage_server.scheduler.hints.hint import encode
from moorage_server.scheduler.hints.writing import hint_of
from moorage_server.state.cluster_state import ClusterState
from moorage_server.state.records import Change, Hold
from moorage_server.state.steps import Step, Steps
from moorage_server.state.transaction import Transaction
from moorage_server.state.write_set import keys_of_difference
from moorage_store import Commit, Conflict, ConflictReason, Position

T = TypeVar("T")

MAX_ATTEMPTS = 24
EXPECTED_ERRORS = (CallRefused, InvalidInput, TimeSliceExceeded)
"""Raised on purpose. Any other error may have left an index half changed, so the replica must be loaded again."""


def too_many_conflicts() -> Contended:
    return Contended(f"conflicted with other workers {MAX_ATTEMPTS} times; nothing was written, so try again")


@dataclass(slots=True)
class CommitCounters:
    """What one worker has done, for its metrics."""

    commits: int = 0
    conflicts: int = 0
    placements_kept: int = 0
    placements_lost: int = 0
    loads: int = 0
    histories_lost: int = 0
    slow_requests: int = 0


class QueuedRequest(Struct, Generic[T], eq=False):
    """One caller's operation, and its result once it has run."""

    operation: Callable[[Transaction], T]
    timer: Timer
    frees: bool = False
    """The operation needs next to no new space, as a release does, so a full store still accepts it."""
    urgent: bool = False
    """It is a lease call, such as Renew. These share a batch only with each other, and never wait for priority."""
    alone: bool = False
    """The operation needs the replica to itself, and joins no batch."""
    done: bool = False
    result: T | None = None
    error: BaseException | None = None
    position: Position | None = None

    @property
    def crashed(self) -> bool:
        return self.error is not None and not isinstance(self.error, EXPECTED_ERRORS)


class _Attempt(Struct):
    """What one request did when it last ran."""

    changes: Sequence[Change] = ()
    steps: Sequence[Step] = ()


class ConflictEffect(Struct):
    """What a conflict did to a batch's placements."""

    lost: int = 0
    """How many must be decided again."""
    kept_on: list[str] = field(default_factory=list)
    """The node of each placement that it did not touch."""


class Batch:
    """The requests of one commit. An attempt runs them all, and there is another after each conflict."""

    def __init__(self, requests: Sequence[QueuedRequest[Any]]) -> None:
        self.requests = requests
        self.urgent = requests[0].urgent
        self.caught_up = False
        """The replica has looked at the store since the requests arrived."""
        self.caught_up_at: int | None = None
        """The store's time at that look."""
        self.conflicts = 0
        self.last_conflict = ConflictEffect()
        self.starts_lease = False
        """The latest attempt made a reservation, whose lease runs from the time of that attempt."""
        self._attempts = [_Attempt() for _ in requests]
        self._unchanged: set[str] = set()
        """The conflict keys that the latest attempt relied on, and that nobody has written since."""

    @property
    def placed_pods(self) -> bool:
        return any(attempt.steps for attempt in self._attempts)

    def run(self, transaction: Transaction, start_timer: Callable[[Timer], None]) -> None:
        """Run the requests in order. One that fails leaves no change behind, and does not affect the others."""
        state, reads = transaction.state, transaction.reads
        unchanged, self._unchanged = self._unchanged, set()
        for index, request in enumerate(self.requests):
            earlier, attempt = self._attempts[index], _Attempt()
            # A commit that any other would conflict with learns nothing from its conflict, so it needs no steps.
            steps = None if transaction.only_at_base else Steps(state, earlier.steps, unchanged)
            transaction.reads, transaction.steps = set(), steps
            with state.fork() as fork:
                transaction.dirty = fork.mark() > 0
                follows_refusal = transaction.refused
                if _run_request(request, transaction, start_timer):
                    fork.keep()
                    if follows_refusal:
                        transaction.hints.append(encode(hint_of(fork.changes(), state)))
                    attempt.steps = steps.taken if steps else ()
                    attempt.changes = fork.changes() if request is not self.requests[-1] else ()
            self._attempts[index] = attempt
            reads.update(transaction.reads, *[step.reads for step in attempt.steps])
            # To the requests after it, a difference in what this one did is like another worker's commit.
            if unchanged and request is not self.requests[-1]:
                unchanged -= keys_of_difference(earlier.changes, attempt.changes, state)
        transaction.reads = reads

    def note_conflict(self, commit: Commit, conflict: Conflict, state: ClusterState) -> None:
        """Prepare for the next attempt, which must run on a state that has just the conflict's missed commits."""
        # A commit made without catching up fails whenever anything was missed, which says nothing about contention.
        self.conflicts += self.caught_up
        self.caught_up, self.last_conflict = True, ConflictEffect()
        if conflict.reason is ConflictReason.CLOCK:
            self.caught_up_at = None
        self._unchanged = set() if conflict.keys is None else set(commit.reads) - conflict.keys
        for step in (step for attempt in self._attempts for step in attempt.steps):
            nodes = [hold.node for _, _, hold in step.changes if isinstance(hold, Hold)]
            if step.still_holds(self._unchanged, state):
                self.last_conflict.kept_on += nodes
            else:
                self.last_conflict.lost += len(nodes)

    def forget_placements(self) -> None:
        """The replica has changed in ways that no conflict has described, so nothing can be kept."""
        self._unchanged, self.last_conflict = set(), ConflictEffect()

    def start_over(self) -> None:
        self.forget_placements()
        self.caught_up, self.caught_up_at = False, None

    def count_abandoned(self) -> int:
        """How many of the requests have callers that no longer wait."""
        return sum(not request.timer.is_wanted() for request in self.requests)

    def answer_at(self, position: Position) -> None:
        for request in self.requests:
            request.position = position


def _run_request(request: QueuedRequest[Any], transaction: Transaction, start_timer: Callable[[Timer], None]) -> bool:
    """Give the request its result or its error. True if it succeeded. An unexpected error is also raised."""
    # It was too slow in an earlier attempt, and will run again in the queue for slow requests.
    if isinstance(request.error, TimeSliceExceeded):
        return False
    transaction.budget, request.error = request.timer, None
    try:
        start_timer(request.timer)
        request.result = request.operation(transaction)
        request.timer.check_wanted()
    except BaseException as error:
        request.error = error
        if request.crashed:
            raise
    return request.error is None
