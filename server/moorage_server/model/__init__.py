"""Kubernetes objects as immutable typed values, and the readers that make them from manifests."""
