"""Everything in Moorage that talks to a Kubernetes API server. It uses only Moorage's public Python client.

- `api/`: requests to the API server, the kinds that Moorage stores, and watches.
- `mirror/`: `moorage sync`, which copies a live cluster into Moorage.
- `binding/`: writes a reservation to Kubernetes. The names that this package exports are public, and no others.
- `scheduler/`: `moorage schedule`, which binds pending pods where Moorage places them.
- `webhook/`: `moorage webhook`, which reserves in Moorage what other schedulers give out.
- `eviction/`: `moorage make-room --evict`, which carries out a held plan.
- `monitoring`: the health endpoints and metrics of these commands.
"""
