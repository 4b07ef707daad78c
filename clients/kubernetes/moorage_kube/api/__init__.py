"""Access to the Kubernetes API server.

- `client`: sends requests, with objects as plain JSON.
- `credentials`: reads a kubeconfig or a service account.
- `kinds`: the kinds that Moorage stores, and how to find their API paths.
- `version`: the cluster's Kubernetes release.
- `watcher`: keeps one watch open in a background task.
"""
