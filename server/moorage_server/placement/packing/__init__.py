"""The policies PACK and LEAST_FRAGMENTATION. They order nodes and devices, and never decide whether a pod fits."""

from moorage_server.placement.packing.scoring import packing_parts

__all__ = ["packing_parts"]
