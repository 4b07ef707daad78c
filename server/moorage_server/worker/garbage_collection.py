"""Keeps Python's cycle collector from walking a large replica, which would stop every call for seconds."""

from __future__ import annotations

import gc
import logging
import sys
import time

_log = logging.getLogger(__name__)
_NEVER = 2**31 - 1
_SLACK_BLOCKS = 1_000_000


class Sweeper:
    """Only young objects are collected as a matter of course.

    Old ones, such as a replica that was thrown away, are collected once memory has doubled while the clusters have not
    grown. So neither loading a cluster nor serving it causes a full collection, and memory still stays bounded.
    """

    def __init__(self) -> None:
        gc.freeze()
        gc.set_threshold(20_000, 5, _NEVER)
        self._records, self._blocks = 0, sys.getallocatedblocks()

    def sweep_if_due(self, records: int) -> None:
        blocks = sys.getallocatedblocks()
        if records > 1.1 * self._records:
            self._records, self._blocks = records, blocks
        elif blocks > 2 * self._blocks + _SLACK_BLOCKS:
            began = time.monotonic()
            gc.collect()
            self._records, self._blocks = records, sys.getallocatedblocks()
            _log.info("collected garbage", extra={"fields": {"seconds": round(time.monotonic() - began, 3)}})
