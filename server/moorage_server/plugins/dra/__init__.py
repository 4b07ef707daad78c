"""Dynamic resource allocation: selectors, pools, capacity, counters, the search, claims and utilisation."""
