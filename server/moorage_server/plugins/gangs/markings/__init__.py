"""A reader for each way of marking pods as a gang. docs/reference/gang-markings.md describes them.

To add one, subclass `base.Marking` in a module of its own, and list it in `registry`.
"""
