"""A worker process under a supervisor, run as `python -m` with the descriptor of the link between them.

It receives its Orders. It sends the text of why it cannot start, or else its metrics for as long as it serves.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from moorage_server.worker import logs
from moorage_server.worker import serve as serving
from moorage_server.worker.options import CannotStart
from moorage_server.worker.supervisor import Orders

if TYPE_CHECKING:
    from moorage_server.worker.server import Worker


def main() -> None:
    signals, link = serving.Signals(), Connection(int(sys.argv[1]))
    orders: Orders = link.recv()
    threading.Thread(target=_die_with_supervisor, args=(link,), daemon=True).start()
    logs.configure(orders.logs)
    try:
        worker = serving.new_worker(orders.worker)
    except CannotStart as error:
        link.send(str(error))
        sys.exit(1)
    with worker:
        serving.attend(worker, signals, orders.warns, lambda: link.send(_measure(worker) if orders.measures else []))


def _measure(worker: Worker) -> object:
    from moorage_server.worker import metrics

    return metrics.measure(worker)


def _die_with_supervisor(link: Connection) -> None:
    """The kernel closes the other end however the supervisor ends. A worker owns nothing, so it can go at once."""
    with suppress(EOFError, OSError):
        link.recv_bytes()
    os._exit(1)


if __name__ == "__main__":
    main()
