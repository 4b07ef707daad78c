"""What each client does. The cluster is small and nearly full, so that clients collide and refusals are common."""

import copy
import itertools
import threading
import time
from collections import deque

from tests.e2e.faults.history import UNKNOWN, Call
from tests.e2e.faults.model import SHAPES, ZONES

_SECOND = 1_000_000
_KEPT = 4
_GANG_SHAPES = ("small", "large", "gpu", "half", "red", "solo")


class Workload:
    def __init__(self, name, random, callers, calls):
        self._name, self._random, self._callers, self._calls = name, random, callers, calls
        self._numbers = itertools.count()
        self._own = deque()
        """Reserve's answers, with holds to give back."""
        self._past = deque(maxlen=20)

    def run(self, stop):
        weights = {
            self._reserve: 36,
            self._confirm: 16,
            self._renew: 8,
            self._release_part: 3,
            self._repeat: 5,
            self._bind: 5,
            self._snapshot: 4,
            self._disturb_node: 1.5,
            self._bind_stranger: 1,
        }
        while not stop.is_set():
            self._random.choices(list(weights), list(weights.values()))[0]()
            while len(self._own) > _KEPT:
                self._give_back(self._own.popleft())

    def _make(self, request, caller=None):
        call = copy.copy(request)
        # Now and then the caller gives up while the worker is at it.
        timeout = self._random.uniform(0.001, 0.02) if self._random.random() < 0.01 else 20
        self._calls.append((caller or self._random.choice(self._callers)).make(call, timeout))
        if call.status not in ("OK", "FAILED_PRECONDITION"):
            time.sleep(0.03)
        return call

    def _persist(self, request):
        """Tries until it has an answer, through any worker."""
        for _ in range(1000):
            if (call := self._make(request)).status not in {*UNKNOWN, "ABORTED", "RESOURCE_EXHAUSTED"}:
                break
        return call

    def _pod(self, shapes):
        return f"{self._random.choice(shapes)}-{self._name}-{next(self._numbers)}"

    def _ttl(self):
        return int(_SECOND * self._random.choice((0.03, 0.1, 0.3, 3, 3)))

    def _reserve(self):
        random = self._random
        gang = random.random() < 0.15
        if gang:
            pods = [self._pod(_GANG_SHAPES) for _ in range(random.randint(2, 3))]
        elif random.random() < 0.1:
            pods = [f"{random.choice(('small', 'gpu'))}-contested"]
        else:
            pods = [self._pod(list(SHAPES)) for _ in range(random.choice((1, 1, 2, 3)))]
        owner = f"{self._name}-{next(self._numbers)}"
        request = Call("reserve", owner, tuple(pods), gang=gang, ttl=self._ttl(), repeatable=random.random() < 0.8)
        answers = []
        twin = threading.Thread(target=lambda: answers.append(self._make(request, self._callers[0])))
        if twinned := request.repeatable and random.random() < 0.15:
            twin.start()
        answers.append(self._make(request))
        if twinned:
            twin.join()
        if request.repeatable and all(answer.status in UNKNOWN for answer in answers):
            answers.append(self._persist(request))
        if placed := next((answer for answer in answers if answer.reservation), None):
            self._own.append(placed)
            self._past.append((request, placed))

    def _recent(self):
        """Usually one that the client has not given back."""
        if self._own and self._random.random() < 0.9:
            return self._random.choice(self._own)
        return self._random.choice(self._past)[1] if self._past else None

    def _one_pod(self, answer):
        return self._random.choice([each for each in answer.decisions if each.outcome == "PLACED"])

    def _confirm(self):
        if answer := self._recent():
            pods = (self._one_pod(answer).pod,) if self._random.random() < 0.3 else ()
            self._make(Call("confirm", answer.reservation, pods))

    def _renew(self):
        if answer := self._recent():
            self._make(Call("renew", answer.reservation, ttl=self._ttl()))

    def _release_part(self):
        if answer := self._recent():
            self._make(Call("release", answer.reservation, (self._one_pod(answer).pod,)))

    def _repeat(self):
        if repeatable := [request for request, _ in self._past if request.repeatable]:
            self._make(self._random.choice(repeatable[-5:]))

    def _bind(self):
        if self._own and not (decision := self._one_pod(answer := self._own[0])).pod.endswith("contested"):
            self._make(Call("bind", decision.pod, node=decision.node))
            self._random.choice((self._confirm, self._renew, self._reserve, self._snapshot))()
            self._persist(Call("release", answer.reservation))
            self._persist(Call("delete pod", decision.pod))

    def _bind_stranger(self):
        pod = self._pod(("large", "web", "solo"))
        self._make(Call("bind", pod, node=self._random.choice(list(ZONES))))
        self._confirm()
        self._persist(Call("delete pod", pod))

    def _snapshot(self):
        self._make(Call("snapshot"))

    def _disturb_node(self):
        node = self._random.choice(list(ZONES))
        self._make(self._random.choice((Call("delete node", node), Call("apply node", node, cordoned=True))))
        self._reserve()
        self._persist(Call("apply node", node))

    def _give_back(self, answer):
        if self._random.random() < 0.1 and not (pod := self._one_pod(answer).pod).endswith("contested"):
            self._make(Call("delete pod", pod))
        self._persist(Call("release", answer.reservation))
