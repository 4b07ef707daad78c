"""Kubernetes objects as immutable typed values, the rules for matching them, and the server's errors.

This is the server's lowest layer. `moorage_server.manifests` builds these values from YAML or JSON.
"""
