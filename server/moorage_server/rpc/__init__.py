"""The gRPC API: everything between a call on the wire and the packages that answer it.

- `transport/`: the gRPC server, which passes messages on as bytes.
- `middleware/`: what every call passes through, such as access control, limits and metrics.
- `services/`: one servicer for each gRPC service.
- `convert/`: conversion between protobuf messages and the server's own types.
- `cluster_view`: the copy of a cluster's state that the Snapshot RPC reports. `topologies` is a part of it.
- `startup`: the error for a setting that keeps a worker from starting.
"""
