"""Inter-pod affinity, anti-affinity and topology spread: the rules that depend on the pods of other nodes.

A topology domain is the set of nodes that have one value of a topology key, such as one zone.

    affinity              the InterPodAffinity plugin
    affinity_terms        a pod's affinity terms, prepared for matching
    spread                the PodTopologySpread plugin
    spread_constraints    a pod's spread constraints, prepared for matching
    index                 where the pods that match a selector are; both plugins read it
    domains               topology domains and pod counts, as NumPy arrays
    label_indexes         finds the pods of a selector, and the selectors of a pod
    conflict_keys         detects concurrent commits that would together break a rule
"""
