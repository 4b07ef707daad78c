"""Drain: whether nodes can be removed, and where their pods would move."""
