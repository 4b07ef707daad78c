"""The in-memory indexes of a cluster's claims and devices.

`claims` tracks which allocation each claim has, and passes that to `devices`, which answers where a set of claims fits.
The other modules are the parts of the device index: `locations` says which pools reach which nodes, `columns` keeps
per-node summaries in NumPy arrays, and `attribute_view` caches what searches have found.
"""
