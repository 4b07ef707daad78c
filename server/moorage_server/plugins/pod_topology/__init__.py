"""Pod affinity, pod anti-affinity and topology spread."""
