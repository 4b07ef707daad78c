"""Apply, Delete and Sync: how Kubernetes objects get into a cluster."""
