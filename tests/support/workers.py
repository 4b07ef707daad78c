"""Real workers on loopback."""

import sys

from moorage_server.worker.server import Worker, WorkerOptions
from tests.support.processes import Process, free_port


def running_worker(store_url="memory", **options):
    """A worker in the test's own process. It is a context manager, and has an `address`."""
    return Worker(WorkerOptions(store=store_url, **{"listen": "127.0.0.1:0", **options}))


class WorkerProcess(Process):
    """`moorage serve`, in a process of its own."""

    def __init__(self, store_url, *flags, env=None):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        command = [sys.executable, "-m", "moorage", "serve", "--store", store_url, "--listen", self.address, *flags]
        super().__init__(*command, port=port, env=env)
