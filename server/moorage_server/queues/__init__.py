"""The line of workloads that wait in Kueue's queues. docs/concepts/queue-order.md has the rules.

- `workloads`: makes workloads of the pending pods. `needs` says what each would be charged.
- `order`: the order in which they are admitted.
- `line`: why each of them waits.
- `tree`: the cohorts and queues, for display.
- `hold_room`: which workloads get room held. `soonest` finds that room, and `scheduler/held_room.py` keeps others out.
"""
