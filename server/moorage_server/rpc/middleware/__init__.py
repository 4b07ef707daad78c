"""What every gRPC call passes through on its way to a servicer and back.

- `handlers`: wraps each servicer method, and applies all of the following.
- `access`: identifies the caller and checks its role.
- `namespace_limit`: keeps a caller within its namespaces, and `redaction` hides the others' names from it.
- `limits`: refuses calls when the worker is at capacity.
- `calls`: what a servicer sees of the call in progress.
- `statuses`: maps exceptions to gRPC statuses.
- `metrics`: counts and times calls for Prometheus.
"""
