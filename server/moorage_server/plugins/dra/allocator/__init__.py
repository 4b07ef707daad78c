"""Allocates devices to claims on one node, as Kubernetes' structured allocator does.

The inputs are a `demand` (a pod's unallocated claims) and the node's sections (`pools`). A section is the part of one
resource pool that the node can reach. `usage` and `projection` describe a section without device names, so that nodes
with the same hardware in the same state share one result. `build_problem` and `choice` pick the devices, `results`
writes the AllocationResult, and `explanation` says why a node does not fit.
"""
