"""`moorage serve`."""

import gc
import signal
import threading

import click


@click.command()
@click.option("--store", default="sqlite:///moorage.db")
@click.option("--listen", default="127.0.0.1:50051")
def serve(store: str, listen: str) -> None:
    """Run a worker."""
    from moorage_server.rpc.worker import Worker, WorkerOptions

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    with Worker(WorkerOptions(store=store, listen=listen)):
        stop.wait()
