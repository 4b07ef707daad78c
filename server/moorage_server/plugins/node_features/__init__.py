"""Node declared features: a pod that uses an optional kubelet feature runs only on a node that declares it."""
