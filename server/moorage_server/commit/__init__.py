"""Runs requests on a replica of a cluster, and commits what they changed to the store."""
