"""Makes the pods that a workload's controller would create, with one module for each controller.

`kinds` is the table of them. Each fills in a `Workload`, and `expansion` turns that into manifests. Those say what is a
gang only as real pods do, by labels, annotations and PodGroups, which `markings` writes.
"""
