"""Deciding where pods go, and committing what was decided."""
