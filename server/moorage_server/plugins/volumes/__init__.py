"""Volumes: where they can be attached, how many a node takes, and the binding of their claims."""
