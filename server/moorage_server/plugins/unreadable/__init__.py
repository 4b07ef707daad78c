"""Keeps pods away from whatever an object that Moorage could not read may affect.

- `plugin`: the rule.
- `references`: the objects and device drivers that a pod depends on.
- `index`: the nodes that reach the device pools of such an object.
"""
