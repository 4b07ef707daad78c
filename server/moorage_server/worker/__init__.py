"""The worker: the process that `moorage serve` runs. It serves the gRPC API and keeps its state in a store.

- `options`: its settings.
- `server`: the Worker class, a gRPC server with its background tasks.
- `serve`: runs one Worker as a process, until a signal stops it.
- `supervisor`, `child`: run several worker processes on one port.
- `addresses`, `tls`: where and how it listens.
- `health`, `metrics`, `queue_metrics`, `logs`: what it reports.
- `garbage_collection`: keeps Python's collector from pausing calls.
"""
