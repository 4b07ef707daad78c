"""Runs requests on a worker's in-memory copy of a cluster, and commits what they changed to the store.

A request finds its cluster in clusters.py, waits in request_queue.py, and is run and committed by loop.py. A lease call
(Renew, Confirm, Release or TakeOver) that would have to wait is run by lease_calls.py instead.

A worker is a Moorage server process, and its copy of a cluster is called a replica.
"""
