"""Host ports: two pods on one node cannot use the same one.

plugin    the plugin, like kube-scheduler's NodePorts
index     the nodes on which each port is in use
ports     when two ports conflict, and how a port is written in a message
"""
