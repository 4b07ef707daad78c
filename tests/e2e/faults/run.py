"""One fault run. The seed fixes the order of faults and each client's choices, but not how threads interleave."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.faults import manifests
from tests.e2e.faults.caller import now
from tests.e2e.faults.checker import check
from tests.e2e.faults.fleet import Fleet
from tests.e2e.faults.history import UNKNOWN, Call, History
from tests.e2e.faults.model import ZONES
from tests.e2e.faults.workload import Workload
from tests.support.paths import ROOT
from tests.support.servers import wait_until

CLIENTS = 9
SAVED = ROOT / "build" / "histories"


def record(seed, *, answers, faults=Fleet.FAULTS, flags=()):
    """Each fault strikes once, in a random order, and `answers` calls are answered around them."""
    rng, calls, struck, stop = random.Random(seed), [], [], threading.Event()
    with Fleet() as fleet:
        fleet.start(rng, *flags)
        first = fleet.callers[0]
        first.apply(manifests.configuration(), 60)
        calls += [first.make(Call("apply node", node)) for node in ZONES]
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [Workload(f"c{n}", random.Random(f"{seed}/{n}"), fleet.callers, calls) for n in range(CLIENTS)]
            running = [pool.submit(client.run, stop) for client in clients]
            try:
                for fault in rng.sample(faults, len(faults)):
                    _await_answers(calls, answers / (len(faults) + 1), running)
                    struck.append((now(), fault.__name__))
                    fault(fleet)
                    fleet.audit()
                _await_answers(calls, answers / (len(faults) + 1), running)
            finally:
                stop.set()
        _confirm_what_was_lost(fleet, calls)
        calls += [caller.make(Call("snapshot")) for caller in fleet.callers]
        fleet.end_term()
    return History(seed, sorted(calls, key=lambda call: call.invoked), fleet.terms, struck, fleet.audited)


def check_and_save(history):
    """The verdict. A history with a violation is saved, and its first violation says where."""
    verdict = check(history)
    if verdict.violations:
        verdict.violations.insert(0, f"the history is in {history.save(SAVED / f'seed-{history.seed}.json')}")
    return verdict


def _await_answers(calls, count, running):
    """However slowly they come, as long as they do."""
    start = len(calls)

    def answered():
        for client in running:
            if client.done():
                client.result()
        return sum(call.status not in UNKNOWN for call in calls[start:])

    while (so_far := answered()) < count:
        wait_until(lambda: answered() > so_far, "the workers to answer", seconds=120)
        time.sleep(0.05)


def _confirm_what_was_lost(fleet, calls):
    """The checker insists that these fail."""
    newest = {commit.mark.partition("\n")[0] for term in fleet.terms for commit in term.commits[-100:]}
    for reservation in {call.reservation for call in calls if call.reservation and call.position.history in newest}:
        calls.append(fleet.callers[0].make(Call("confirm", reservation)))
