"""Controls when Python's cycle collector runs in a worker, a Moorage server process.

A worker keeps a replica, an in-memory copy, of each cluster that it serves. A full collection walks all of those
objects, which for a large cluster would pause every call for seconds.
"""

from __future__ import annotations

import atexit
import gc
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger(__name__)
_NEVER = 2**31 - 1
_SLACK_BLOCKS = 1_000_000
"""Memory must also have grown by this many allocated blocks, so that a small process is not collected often."""
_OBJECTS_BETWEEN_RARE_COLLECTIONS = 5_000_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a worker that runs inside one command. Searching its cluster for garbage would add a third to the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_RARE_COLLECTIONS)
    try:
        yield
    finally:
        # This moves every object to the oldest generation, which puts off the next collection.
        gc.freeze()
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        # Python would also collect once more as it exits.
        atexit.register(gc.freeze)


class GarbageCollector:
    """Turns off automatic full collections. Young objects are still collected automatically.

    Old garbage, such as a discarded replica, is collected once memory has doubled while the clusters have not grown. So
    neither loading a cluster nor serving it causes a full collection, and memory still stays bounded.
    """

    def __init__(self) -> None:
        # Leave what exists at start-up out of all collections, and put the threshold for full ones out of reach.
        gc.freeze()
        gc.set_threshold(20_000, 5, _NEVER)
        self._baseline_records, self._baseline_blocks = 0, sys.getallocatedblocks()

    def collect_if_due(self, records: int) -> None:
        """`records` is how many records the worker's replicas hold in all. The main thread calls this regularly."""
        blocks = sys.getallocatedblocks()
        if records > 1.1 * self._baseline_records:
            # The clusters have grown, which explains any growth in memory.
            self._baseline_records, self._baseline_blocks = records, blocks
        elif blocks > 2 * self._baseline_blocks + _SLACK_BLOCKS:
            began = time.monotonic()
            gc.collect()
            self._baseline_records, self._baseline_blocks = records, sys.getallocatedblocks()
            _log.info("collected garbage", extra={"fields": {"seconds": round(time.monotonic() - began, 3)}})
