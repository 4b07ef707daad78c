"""`moorage sync`: copies a live cluster into Moorage and keeps the copy current.

- `mirror`: the main loop, which also sends heartbeats while the copy can be trusted.
- `reflector`: lists and watches one kind.
- `history`: detects that Moorage's store has lost writes.
- `load`: applies objects in bulk, and finds those that Moorage rejects.
"""
