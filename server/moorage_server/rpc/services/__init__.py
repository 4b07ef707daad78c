"""One servicer for each gRPC service. A method converts its request, runs it on a cluster, and builds the response.

- `cluster`: stores and reads a cluster's objects and settings.
- `placement`: decides where pods go, and manages reservations.
- `planning`: answers what-if questions, and changes nothing.
- `queues`: lists the waiting line, and holds room for the first in it.
- `watch`: the event stream of ClusterService.Watch.
"""
