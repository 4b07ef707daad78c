"""Reserve, and what happens to a reservation afterwards.

A hold is the room that is kept for one pod, and a reservation is the set of holds that one Reserve call made. Its holds
are leased: they expire at a deadline unless they are renewed, or confirmed once their pods are bound.
"""
