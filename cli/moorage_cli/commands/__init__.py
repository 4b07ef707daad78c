"""The subcommands. Each module is imported only when one of its commands runs.

- Placing pods: `why`, `reserve` (allocate, reserve), `leases` (confirm, release, renew, reservations).
- Planning: `scale_up`, `drain`, `preempt`, `make_room`, `headroom`.
- Stored objects and settings: `objects` (apply, delete, get), `settings` (configure, clusters).
- Looking at a cluster: `snapshot`, `top`, `report`, `watch`.
- Long-running processes: `serve`, `live` (sync, schedule).
- Others: `admin` (check, export, import), `completion`.

A command's docstring is its `--help` text.
"""
