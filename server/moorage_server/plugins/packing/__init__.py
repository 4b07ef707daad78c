"""The policies PACK and LEAST_FRAGMENTATION. They order nodes and devices, and never decide whether a pod fits."""
