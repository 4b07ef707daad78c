"""A cluster's state in a worker's memory: its records, and the tables that are derived from them.

Start with records.py for what is stored, and cluster_state.py for how it is changed and how changes are undone.

A worker is a Moorage server process. A record is a stored Kubernetes object, or one of Moorage's own.
"""
