"""Apply, Delete and Sync: how Kubernetes objects get into a cluster, and what they do to its holds."""
