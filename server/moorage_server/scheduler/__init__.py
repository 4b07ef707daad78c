"""Decides where pods go, by running the plugins against a cluster's state. It never talks to the store.

cycle.py places one pod, placement.py all the pods of a request, and gang/ the pods that must be placed together.
"""
