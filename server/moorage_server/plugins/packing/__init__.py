"""Node scores for the policies PACK and LEAST_FRAGMENTATION. They order nodes and devices, and never decide what fits.

PACK prefers the fullest nodes and devices. LEAST_FRAGMENTATION also prefers the node on which the pod wastes the least
device capacity for pods like those that the cluster already has.

    scores                combines the parts of the score; start here
    fragmentation         the formula of LEAST_FRAGMENTATION
    pod_mix               counts the cluster's pods by what they request of devices
    index                 the data that is kept for a cluster, built on first use

One module for each way of requesting a device estimates what the pod would take on each node:

    extended_resources    resources of device plugins, such as nvidia.com/gpu
    group_resources       KubeDevice's group resources
    claimed_devices       DRA claims, with the help of:
      unit_catalogue      a compact form of each physical device
      unit_table          the physical devices of each node
"""
