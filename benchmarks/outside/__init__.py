"""Measures schedulers from the outside, as separate processes.

- `workloads` generates clusters and pods as plain Kubernetes objects.
- `kube_scheduler` and `moorage_worker` each time one scheduler on a workload.
- `harness` starts Redis and Moorage workers, and has a gRPC client for them.
"""
