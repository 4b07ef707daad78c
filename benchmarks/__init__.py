"""Benchmarks. `python -m benchmarks` runs them all, and docs/reference/benchmarks.md has the results.

- `speed`: CPU per pod beside kube-scheduler. `scale`: large clusters. `contention`: many workers on one cluster.
- `gang`, `packing` and `scale_up` each measure the feature that they are named for.
- `racing_packing`, which is run by itself, compares the packing of several workers with that of one.
- `results_page` writes the results into the manual, and `outside` has the workloads and starts the processes.
"""
