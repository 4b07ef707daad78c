"""The entry point of one worker process under `moorage serve --workers N`.

The supervisor runs this module with `python -m`, and passes the file descriptor of a pipe between the two. The child
receives its ChildOptions on the pipe. If it cannot start, it sends back the reason as a string. Otherwise it keeps
sending its list of metrics, which also tells the supervisor that it is serving.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from moorage_server.worker import logs, serve
from moorage_server.worker.options import CannotStart
from moorage_server.worker.supervisor import ChildOptions


def main() -> None:
    signals, pipe = serve.StopSignals(), Connection(int(sys.argv[1]))
    options: ChildOptions = pipe.recv()
    threading.Thread(target=_exit_with_supervisor, args=(pipe,), daemon=True).start()
    logs.configure(options.logs)
    try:
        worker = serve.new_worker(options.worker)
    except CannotStart as error:
        pipe.send(str(error))
        sys.exit(1)
    # This imports NumPy and gRPC, so it must come after `new_worker` has set their environment variables.
    from moorage_server.worker import metrics

    def report() -> None:
        pipe.send(metrics.collect(worker) if options.sends_metrics else [])

    with worker:
        serve.run_until_stopped(worker, signals, options.logs_store_warnings, report)


def _exit_with_supervisor(pipe: Connection) -> None:
    """Exits when the pipe closes, which it does however the supervisor ends.

    No cleanup is needed, because all of a worker's state is in the store.
    """
    with suppress(EOFError, OSError):
        pipe.recv_bytes()
    os._exit(1)


if __name__ == "__main__":
    main()
