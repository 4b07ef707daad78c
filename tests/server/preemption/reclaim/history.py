"""A scheduler that runs jobs through Reserve and Preempt, and checks each plan against the model of Kueue's rules.

Its order is as bad as can be: it asks for the jobs at random, and a victim comes back as soon as it is evicted.
"""

from collections import Counter
from dataclasses import dataclass, field

from moorage.v1.cluster_pb2 import FairSharing
from moorage_server.model.quantity import NANO
from tests.server.preemption.reclaim.kueue_model import Job, Tree
from tests.support.objects import a_pod
from tests.support.plans import verdict
from tests.support.queues import KUEUE, timestamp


@dataclass(eq=False)
class Work:
    name: str
    queue: str
    cpu: int
    priority: int = 0
    pods: int = 1
    memory: int = 0
    created: int = 0
    attempt: int = 0
    """Its pods are made again after each eviction."""
    nodes: list = field(default_factory=list)

    def manifests(self):
        name, labels, annotations = f"{self.name}-{self.attempt}", {KUEUE + "queue-name": self.queue}, None
        if self.pods > 1:
            labels[KUEUE + "pod-group-name"], annotations = name, {KUEUE + "pod-group-total-count": str(self.pods)}
        fields = {"labels": labels, "annotations": annotations, "priority": self.priority}
        pods = [a_pod(f"{name}-{n}", str(self.cpu), str(self.memory), **fields) for n in range(self.pods)]
        for pod in pods:
            pod["metadata"]["creationTimestamp"] = timestamp(self.created)
        for pod, node in zip(pods, self.nodes, strict=False):
            pod["spec"]["nodeName"] = node
        return pods

    def job(self, node):
        """A node's name starts with its flavor, which has one letter."""
        amounts = {"cpu": self.cpu, "memory": self.memory}
        usage = {(node[0], name): self.pods * amount * NANO for name, amount in amounts.items() if amount}
        return Job(self.name, self.queue, self.priority, usage, self.created)


class History:
    def __init__(self, cluster, rng, objects, strategies=()):
        self.client, self.rng, self.tree = cluster(*objects), rng, Tree(objects, strategies)
        self.client.configure(fair_sharing=FairSharing(enabled=bool(strategies), preemption_strategies=strategies))
        self.capacities = {o["metadata"]["name"]: o["status"]["allocatable"] for o in objects if o["kind"] == "Node"}
        self.pending, self.running = [], []
        self.terminating = []
        """The names of the victims' pods."""
        self.nominated = {}
        """For each work that waits for victims: its reservation, and the names of their pods."""
        self.reasons = Counter()
        self.log = []

    def settle(self, rounds=25):
        """Schedule until nothing changes any more. Fails if that does not happen."""
        for _ in range(rounds):
            if not self.round():
                return
        raise AssertionError(f"reclaim does not end: {self.log[-12:]}")

    def round(self):
        """Some victims go, and each pending work gets a turn. False if there was nothing to do."""
        is_busy = bool(self.terminating or self.nominated)
        if gone := [name for name in self.terminating if self.rng.random() < 0.8]:
            self.client.delete([f"Pod/default/{name}" for name in gone])
            self.terminating = [name for name in self.terminating if name not in gone]
        for work in self.rng.sample(self.pending, len(self.pending)):
            is_busy |= self.schedule(work)
        for work, (reservation, victims) in list(self.nominated.items()):
            if victims.isdisjoint(self.terminating):
                # This raises if anything has taken the room that the victims left.
                self.client.confirm(reservation)
                del self.nominated[work]
                self._bind(work)
        return is_busy

    def schedule(self, work):
        pods, victims = work.manifests(), []
        if not (reserved := self.client.reserve(pods, ttl=600)).reservation_id:
            plan = self.client.preempt(pods)
            if verdict(plan) != "POSSIBLE":
                return False
            assert not any(each.preemption_cannot_help for each in reserved.decisions)
            victims = plan.victims
            self._check(work, plan)
            reserved = self.client.reserve(pods, victims=[each.pod for each in victims], ttl=600)
            assert [each.node for each in reserved.decisions] == [each.node for each in plan.decisions]
        self.pending.remove(work)
        work.nodes = [each.node for each in reserved.decisions]
        if victims:
            self.nominated[work] = reserved.reservation_id, {each.pod.name for each in victims}
            self._evict(self._works(victims))
        else:
            self._bind(work)
        return True

    def finish(self, work):
        self.running.remove(work)
        self.client.delete([f"Pod/default/{pod['metadata']['name']}" for pod in work.manifests()])

    def jobs(self):
        """What will run once the victims are gone."""
        return [work.job(work.nodes[0]) for work in (*self.running, *self.nominated)]

    def could_start(self, work, victims, flavor):
        """Whether the quota and the nodes of a flavor would have room for it without these running works."""
        staying = [each for each in (*self.running, *self.nominated) if each not in victims]
        places = 0
        for name, capacity in self.capacities.items():
            left = [
                (int(capacity[what]) - sum(getattr(each, what) * each.nodes.count(name) for each in staying)) // wanted
                for what in ("cpu", "memory")
                if (wanted := getattr(work, what))
            ]
            places += min(left) if name.startswith(flavor) else 0
        jobs = [each.job(each.nodes[0]) for each in staying]
        return places >= work.pods and self.tree.has_quota(work.job(flavor), jobs)

    def _works(self, victims):
        names = Counter(each.pod.name.rsplit("-", 2)[0] for each in victims if each.pod.name not in self.terminating)
        works = [work for work in self.running if work.name in names]
        assert {work.name: work.pods for work in works} == names, "only whole running workloads are evicted"
        return works

    def _check(self, work, plan):
        victims, new = self._works(plan.victims), work.job(plan.decisions[0].node)
        assert self.tree.allows(new, [each.job(each.nodes[0]) for each in victims], self.jobs()), (work, victims)
        for spared in victims:
            rest = [each for each in victims if each is not spared]
            assert not self.could_start(work, rest, plan.decisions[0].node[0]), f"{spared} is not needed for {work}"
        self.reasons.update(each.reason for each in plan.victims)
        self.log.append((work.name, [each.name for each in victims]))

    def _evict(self, works):
        for work in works:
            pods = work.manifests()
            for pod in pods:
                pod["metadata"]["deletionTimestamp"] = timestamp(0)
                self.terminating.append(pod["metadata"]["name"])
            self.client.apply(pods)
            self.running.remove(work)
            work.attempt, work.nodes = work.attempt + 1, []
            self.pending.append(work)

    def _bind(self, work):
        assert self.tree.has_quota(work.job(work.nodes[0]), [each.job(each.nodes[0]) for each in self.running])
        self.client.apply(work.manifests())
        self.running.append(work)
