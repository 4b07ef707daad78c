"""Nominated pods: a pending pod keeps room on the node in its status.nominatedNodeName.

plugin     the plugin, like kube-scheduler's RunFilterPluginsWithNominatedPods
index      the nominated pods, and what they keep on each node
rooms      the room that is held for the first workload in a queue's line, which is kept in the same way
conflicts  the rules other than resources by which a nominated pod keeps another off its node
"""
