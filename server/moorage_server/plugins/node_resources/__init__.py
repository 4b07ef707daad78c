"""Whether a node has enough allocatable resources left for a pod.

The plugin is in `plugin`. The amounts that are free on each node are kept by the cluster's state.
"""
