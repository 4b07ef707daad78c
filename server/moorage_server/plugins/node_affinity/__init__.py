"""Node names, node selectors, node affinity, taints and cordons."""
