"""Queueing hints: what each commit did that could let a refused pod fit. The Recheck call answers from them.

Only the worker that makes a commit has both the old and the new records. `writing` sums them up in a hint, which is
kept with the commit in the store's log. `reading` checks the hints since a refusal against its reasons.
"""
