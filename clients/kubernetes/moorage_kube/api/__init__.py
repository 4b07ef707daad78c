"""Access to the Kubernetes API server.

- `client`: sends requests, with objects as plain JSON.
- `kinds`: the kinds that Moorage stores, and how to find their API paths.
- `version`: the cluster's Kubernetes release.
- `watcher`: keeps one watch open on a background thread.
"""
