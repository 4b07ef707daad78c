"""The Moorage server. docs/internals/architecture.md describes its packages.

All of it is internal. The public surface is the protos, the client packages and the CLI.
"""
