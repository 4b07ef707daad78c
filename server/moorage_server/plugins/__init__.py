"""Each rule as it applies to one pod: a vector form over all nodes, and a plain form for one."""
