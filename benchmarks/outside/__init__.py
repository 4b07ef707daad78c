"""A black-box client, a real Kubernetes control plane, and workloads that any scheduler can be given."""
