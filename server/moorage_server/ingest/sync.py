"""One Sync call, which replaces all objects of some kinds with a list that arrives in pages.

Each page is applied as it comes. The list was made after the Sync began, so it replaces whatever was last written
before that, even if resourceVersions have gone back, as after a restore of etcd. At the end, the objects that were not
listed are deleted. Nothing about the Sync itself is stored, so one that is abandoned leaves nothing to clean up.

A position is a commit in the store's log, and its revision is that commit's number. The mirror is `moorage sync`, the
process that copies a live cluster in. If the cluster has one, the last commit also records that these kinds are synced.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from moorage_server.commit.clusters import Cluster
from moorage_server.commit.timer import Timer
from moorage_server.ingest.apply import PRUNE_LIMIT, Applied, Listing, ReportedObject, apply, prune
from moorage_server.model.call_errors import Contended
from moorage_server.reservations.settings import record_mirror_heartbeat
from moorage_server.state.transaction import Transaction
from moorage_store import HistoryLost, Position


class Sync:
    def __init__(self, cluster: Cluster, kinds: Collection[str], timer: Timer) -> None:
        self._cluster, self._kinds = cluster, kinds
        # An empty write creates the cluster if need be, and gives the position at which the Sync begins.
        _, self.began = cluster.write(lambda _: None, timer, creates=True)
        self._checked_up_to = self.began
        self._listing = Listing(self.began.revision)

    def apply_page(self, objects: Sequence[ReportedObject], timer: Timer) -> tuple[Applied, Position]:
        applied, position = self._cluster.write(
            lambda transaction: apply(transaction, objects, self._listing), timer, creates=True
        )
        self._listing.listed |= applied.accepted
        self._check_history()
        return applied, position

    def finish(self, new_timer: Callable[[], Timer]) -> tuple[int, Position]:
        """Delete what was not listed, in as many commits as it takes. Returns the count, and the last commit."""
        total = 0
        while True:
            self._check_history()
            deleted, position = self._cluster.write(self._prune, new_timer(), frees=True)
            total += deleted
            if deleted < PRUNE_LIMIT:
                return total, position

    def _prune(self, transaction: Transaction) -> int:
        deleted = prune(transaction, self._kinds, self._listing)
        if deleted < PRUNE_LIMIT and transaction.state.settings.mirrored:
            record_mirror_heartbeat(transaction, self._kinds)
        return deleted

    def _check_history(self) -> None:
        """Fail if the store has rolled back: pages may be lost, and revisions no longer show what is older."""
        replica = self._cluster.queue.replica
        try:
            entries = replica.store.changes(replica.cluster, self._checked_up_to).entries
        except HistoryLost:
            raise Contended("the store lost track of where this Sync began; start it again") from None
        self._checked_up_to = entries[-1].position if entries else self._checked_up_to
