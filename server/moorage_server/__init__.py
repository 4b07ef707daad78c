"""The Moorage worker. Internal: the public surface is the protos, the client package and the CLI."""
