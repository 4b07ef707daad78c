"""Shortcuts for reading what comes from the store, which was validated when it was written.

A worker reads a whole cluster when it starts, and then every other worker's commits. Each shortcut gives the same
result as the full reader, and leaves anything unusual to it.
"""
