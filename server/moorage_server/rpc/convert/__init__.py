"""Conversion between protobuf messages and the server's own types.

- `requests`, `request_limits`: parse and validate what callers send.
- `responses`: decisions, holds and other parts that several responses share.
- `message_size`, `reservation_pages`: keep responses within what a client accepts.
- `plans`, `scale_up`: the messages of PlanningService.
- `queues`: the messages of QueueService.
- `snapshots`, `device_states`: the messages of the Snapshot RPC.
"""
