"""Versioned records and a change log."""
