"""Writes on a workload's pods what its controller and its scheduler's integration would, to make a gang of them."""
