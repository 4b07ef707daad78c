"""A package, so that its control plane stops when its tests end."""
