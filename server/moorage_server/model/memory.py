"""Pauses Python's cycle collector while a server process imports its code or loads a cluster."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For a block whose objects nearly all stay. Searching them for garbage would add a tenth to its time."""
    gc.disable()
    try:
        yield
    finally:
        # This moves every object to the oldest generation without looking at it.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
