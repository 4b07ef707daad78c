"""Two workers' views of one cluster, without gRPC, and ways to make their commits meet."""

from moorage_server.commit.clusters import Clusters
from moorage_server.commit.timer import Timer
from moorage_server.ingest import apply as observing
from moorage_server.manifests import read_object
from moorage_server.reservations.reserve import ReservationOptions, reserve
from moorage_server.scheduler.demand import demand_of


def write(cluster, operation):
    return cluster.write(operation, Timer())[0]


def read(cluster, question):
    return cluster.read(lambda transaction: question(transaction.state), Timer())[0]


def applying(*manifests):
    return lambda transaction: observing.apply(transaction, map(read_object, manifests))


def deleting(*keys):
    return lambda transaction: observing.delete(
        transaction, [observing.ObjectIdentity(*key.split("/", 1)) for key in keys]
    )


def reserving(*manifests, victims=(), nodes=None, **fields):
    """Other keywords are fields of the demand."""
    demand, options = demand_of(map(read_object, manifests)), ReservationOptions(victims=victims)
    demand.nodes = nodes and frozenset(nodes)
    for name, value in fields.items():
        setattr(demand, name, value)
    return lambda transaction: reserve(transaction, demand, options)


def nodes_of(reserved):
    return {decision.key.removeprefix("default/"): decision.node for decision in reserved.decided.decisions}


class Rivals:
    """`ours` has just seen `theirs` write, so it commits on condition of its conflict keys."""

    def __init__(self, store, *manifests):
        self.store, self.clusters = store, Clusters(store)
        self.counters = self.clusters.counters
        self.ours, self.theirs = self.clusters.get(""), Clusters(store).get("")
        read(self.ours, lambda _: None)
        write(self.theirs, applying(*manifests))
        read(self.ours, lambda _: None)

    def interrupted(self, operation, interruption):
        """The operation, after whose first run `interruption(result)` is called, before the commit is sent."""
        pending = [interruption]

        def run(transaction):
            assert not transaction.only_at_base
            result = operation(transaction)
            if pending:
                pending.pop()(result)
            return result

        return run

    def race(self, operation, theirs):
        """Run our operation, while the other worker commits the one that `theirs(our first result)` gives."""
        return write(self.ours, self.interrupted(operation, lambda first: write(self.theirs, theirs(first))))
