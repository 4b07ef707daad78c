"""Allocates devices to claims on one node, as Kubernetes' structured allocator does."""
