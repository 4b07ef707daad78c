"""Headroom: how many more copies of a pod fit."""
