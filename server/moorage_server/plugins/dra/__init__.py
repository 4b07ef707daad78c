"""Dynamic resource allocation (DRA): gives the ResourceClaims of a pod devices from the cluster's ResourceSlices.

From the scheduler downwards:

- `plugin`: the DynamicResources plugin, which filters nodes, allocates devices and explains refusals.
- `node_allocatable`, `device_requests`: a second plugin, for the CPU and memory that devices take from their node.
- `pod_claims`, `extended_resources`: work out which claims a pod needs.
- `index/`: the claims and devices of a cluster, with caches that let similar nodes share one search.
- `allocator/`: allocates a pod's claims on one node, as Kubernetes' structured allocator does.
- `search/`: the exact search that the allocator uses, over plain numbers.
- `cel/`: compiles and runs device selectors.

Around them:

- `hold_tracker`: updates holds (pods that are reserved on a node) when their claims or devices change.
- `conflict_keys`: makes two concurrent commits conflict if they use the same claim or pool.
- `selector_validation`: rejects objects whose selectors do not compile.
- `consumers`, `node_copy`, `utilisation`: operations on claims and slices for eviction and planning.
"""
