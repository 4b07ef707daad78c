"""Gangs: which pods must be placed together, and how close to each other. `scheduler/gang` finds their places."""
