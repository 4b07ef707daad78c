"""The gRPC edge: servicers, conversion to and from protobuf, access, limits and metrics."""
