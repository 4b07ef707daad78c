"""What-if questions about a cluster. Each is answered by changing the in-memory cluster state, and undoing that.

- `drain`: whether nodes can be removed, and where their pods would go.
- `headroom`: how many more copies of a pod fit, and which free GPUs cannot be used.
- `scale_up`: which nodes to add so that pending pods fit.
- `replacement_pods`: makes the new pods that `drain` and `headroom` place.
- `daemon_pods`: recognises DaemonSet and static pods, for `drain` and `scale_up`.
"""
