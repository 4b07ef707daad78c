"""Volume scheduling: kube-scheduler's VolumeBinding, VolumeZone, VolumeRestrictions and NodeVolumeLimits.

Placing one pod:

    plugin           the plugin itself; start here
    pod_claims       looks up the pod's PersistentVolumeClaims
    binding          chooses a volume, or provisioning, for each unbound claim
    matching         small predicates on claims, volumes and classes
    in_tree          volume types from before CSI, and their migration

What is kept for a cluster:

    index            the storage objects, and the pods and holds that use them
    limits           attached volumes, against the limit of each node
    supply           available volumes and storage capacity
    ref_counts, columns, topology_groups    the data structures that those three use

Keeping holds (the places reserved for pods) valid:

    conflict_keys    detects concurrent commits that take the same thing
    hold_tracker     finds the holds that a change in the cluster may affect
    hold_check       says whether one hold's volumes are still valid
"""
