"""Hierarchical group resources, as KubeDevice defines them."""
