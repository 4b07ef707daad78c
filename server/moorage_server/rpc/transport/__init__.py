"""A gRPC server that is built directly on the completion queue of gRPC's C core.

`grpc.server` gives each call a thread before it has read the request, and passes the call between threads several
times. That is about a quarter of the CPU time of a small call, and lets silent callers use up the threads. `grpc.aio`
costs as much. So this package uses `grpc._cython.cygrpc`, which both are built on. That module is not public, which is
why pyproject.toml pins grpcio's minor version, and why nothing outside this package imports it.

- `server`: accepts calls, and polls for their events.
- `call`: reads and writes the messages of one call, as bytes.
"""
