"""One Sync, from begin to finish. It lives only as long as its stream, so an abandoned one leaves nothing behind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from moorage_server.commit.clusters import Cluster
from moorage_server.commit.timer import Timer
from moorage_server.ingest.apply import PRUNE_LIMIT, prune
from moorage_server.model.call_errors import Contended
from moorage_server.reservations.settings import hear_from_mirror
from moorage_server.state.transaction import Transaction
from moorage_store import HistoryLost, Position


class Sync:
    def __init__(self, cluster: Cluster, kinds: Collection[str], timer: Timer) -> None:
        self._cluster, self._kinds = cluster, kinds
        self._listed: set[str] = set()
        _, self.began = cluster.write(lambda _: None, timer, creates=True)
        self._reached = self.began

    def note_page(self, record_keys: Iterable[str]) -> None:
        """A page has been applied."""
        self._listed.update(record_keys)
        self._check_history()

    def finish(self, new_timer: Callable[[], Timer]) -> tuple[int, Position]:
        """How much was deleted."""
        total = 0
        while True:
            self._check_history()
            deleted, position = self._cluster.write(self._prune, new_timer(), frees=True)
            total += deleted
            if deleted < PRUNE_LIMIT:
                return total, position

    def _prune(self, transaction: Transaction) -> int:
        deleted = prune(transaction, self._kinds, self._listed, self.began.revision)
        if deleted < PRUNE_LIMIT and transaction.state.settings.mirrored:
            hear_from_mirror(transaction, self._kinds)
        return deleted

    def _check_history(self) -> None:
        """After a rollback, pages may be gone, and revisions no longer say what was written before begin."""
        replica = self._cluster.quick.replica
        try:
            entries = replica.store.changes(replica.cluster, self._reached).entries
        except HistoryLost:
            raise Contended("the store lost track of where this Sync began; start it again") from None
        self._reached = entries[-1].position if entries else self._reached
