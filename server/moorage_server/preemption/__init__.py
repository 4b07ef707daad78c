"""Chooses the pods to evict so that a demand fits."""
