"""`moorage sync`: follows every kind, and vouches for the result only while all of it is fresh and whole."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from moorage import Client, InvalidArgument, MoorageError, NotFound, PermissionDenied, Unauthenticated
from moorage.v1.cluster_pb2 import MirrorSettings
from moorage_kube.api.client import Kubernetes, KubernetesError
from moorage_kube.api.kinds import KINDS
from moorage_kube.mirror.history import History, HistoryLost
from moorage_kube.mirror.reflector import Follower

_IDLE = 0.02
_REPORT_SECONDS = 60.0

_log = logging.getLogger("moorage.sync")


class Mirror:
    def __init__(self, kube: Kubernetes, client: Client, silence_limit: float, stop: threading.Event) -> None:
        self._kube, self._client, self._limit, self._stop = kube, client, silence_limit, stop
        self._settings = MirrorSettings(enabled=True, kinds=KINDS)
        self._settings.silence_limit.FromTimedelta(timedelta(seconds=silence_limit))
        self._followers: list[Follower] = []
        self._failures: dict[str, str] = {}
        self._due: dict[str, float] = {}
        self._said = ""

    def run(self) -> None:
        """Returns once stopped. Only Moorage's refusal of the caller ends it sooner."""
        while not self._stop.is_set():
            try:
                self._surviving(self._follow)
            except (HistoryLost, NotFound):
                _log.warning("Moorage's store has lost history; listing everything again")
            finally:
                for follower in self._followers:
                    follower.close()

    def _follow(self) -> None:
        history = History(self._client, self._client.configure(mirror=self._settings))
        seconds = max(1, int(self._limit / 3))
        self._followers = [Follower(self._kube, self._client, history, kind, seconds) for kind in KINDS]
        self._failures, self._due = {}, {}
        while not self._stop.is_set():
            self._surviving(lambda: self._turn(history))

    def _surviving(self, step: Callable[[], None]) -> None:
        try:
            step()
        except (InvalidArgument, NotFound, PermissionDenied, Unauthenticated):
            raise
        except MoorageError as error:
            self._say(logging.WARNING, f"Moorage is failing: {error}")
            self._stop.wait(0.5)

    def _turn(self, history: History) -> None:
        for follower in self._followers:
            if not self._stop.is_set():
                self._mend(follower, history)
        busy = [follower.forward() for follower in self._followers]
        if self._is_due("heartbeat", self._limit / 6):
            self._vouch(history)
        if not any(busy):
            self._stop.wait(_IDLE)

    def _mend(self, follower: Follower, history: History) -> None:
        kind = follower.kind
        try:
            if follower.needs_list and self._is_due(f"list {kind}", self._limit / 3):
                # Finishing a Sync counts as being heard from, though other kinds may be stale. This outweighs it.
                history.note(self._client.heartbeat(lag=2 * self._limit))
                follower.relist()
                self._failures.pop(kind, None)
                if follower.resource is None:
                    _log.info("the cluster does not serve %s; it is mirrored as empty until it does", kind)
            elif follower.listed and self._is_due(f"look {kind}", 2 * self._limit):
                follower.look_again()
        except (KubernetesError, InvalidArgument) as error:
            self._failures[kind] = str(error)

    def _vouch(self, history: History) -> None:
        described = self._client.describe()
        history.note(described)
        history.audit()
        if not described.mirror.enabled:
            raise HistoryLost
        lag = time.monotonic() - min(each.complete_at for each in self._followers if each.resource or not each.listed)
        if doubts := self._doubts() or [f"it is over {self._limit:g} s behind"] * (lag > self._limit):
            more = f" (and {len(doubts) - 3} more)" if len(doubts) > 3 else ""
            self._say(logging.ERROR, f"the mirror cannot be trusted, so heartbeats stop: {'; '.join(doubts[:3])}{more}")
            return
        history.note(self._client.heartbeat(lag=lag))
        refused = sum(len(each.refusals) for each in self._followers)
        left_out = f", without {refused:,} that Moorage refuses" if refused else ""
        self._say(logging.INFO, f"mirroring every object{left_out}", f", at most {lag:.1f} s behind")

    def _doubts(self) -> list[str]:
        doubts = []
        for each in self._followers:
            if each.needs_list:
                doubts.append(f"cannot list {each.kind}: {self._failures.get(each.kind, 'it is due again')}")
            elif each.feed and each.feed.problem:
                doubts.append(f"cannot watch {each.kind}: {each.feed.problem}")
            doubts += [f"cannot store {refusal.reason}" for refusal in each.refusals.values() if refusal.critical]
        return doubts

    def _say(self, level: int, state: str, detail: str = "") -> None:
        """At once when the state changes, and otherwise once a minute."""
        if self._is_due("report", _REPORT_SECONDS) or state != self._said:
            _log.log(level, "%s%s", state, detail)
        self._said = state

    def _is_due(self, chore: str, period: float) -> bool:
        now = time.monotonic()
        if now < self._due.get(chore, -math.inf):
            return False
        self._due[chore] = now + period
        return True
