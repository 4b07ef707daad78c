"""Whether a node has enough allocatable resources left for a pod."""
