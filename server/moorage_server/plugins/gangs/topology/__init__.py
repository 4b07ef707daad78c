"""Turns the level that a gang asks for, such as a rack, into the domains of every node. See docs/concepts/topology.md.

- `specs`: reads and validates Topologies, HyperNodes and Kueue's queues.
- `choice`: which Topology a level belongs to.
- `levels`: numbers the domains of a list of node labels.
- `hypernodes`: the same for Volcano's tree of HyperNodes.
- `index`: caches the results.
"""

from moorage_server.plugins.gangs.topology.choice import find_levels, label_levels
from moorage_server.plugins.gangs.topology.hypernodes import hypernode_levels
from moorage_server.plugins.gangs.topology.index import LevelCache
from moorage_server.plugins.gangs.topology.levels import GroupLevels, label_level
from moorage_server.plugins.gangs.topology.specs import validate

__all__ = ["GroupLevels", "LevelCache", "find_levels", "hypernode_levels", "label_level", "label_levels", "validate"]
