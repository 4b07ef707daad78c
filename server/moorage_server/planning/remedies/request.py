"""Finds the smallest changes to a request with which it fits."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from moorage_server.model.changes import ChangeKind
from moorage_server.planning.remedies.remedy import Remedy, RemedyKind, Steps
from moorage_server.planning.remedies.trials import Trials
from moorage_server.planning.scale_up.nodes.machine_state import is_startup_taint, is_status_taint
from moorage_server.scheduler.what_if.changes import request_relaxations
from moorage_server.scheduler.what_if.pods import Toleration
from moorage_server.scheduler.what_if.relaxation import Relaxation

_MAX_REMEDIES = 6
_MAX_RELAXATIONS_PAIRED = 12


def request_remedies(trials: Trials) -> Iterator[Remedy]:
    """Each single change that helps. If none does, one combination of which no part can be left out."""
    relaxations = [each for each in request_relaxations(trials.demand, trials.context) if _is_sensible(each)]
    found = 0
    for relaxation in relaxations:
        if found < _MAX_REMEDIES and trials.fits(furthest := _furthest([relaxation])):
            found += 1
            yield Remedy(RemedyKind.REQUEST, *trials.fewest_steps(furthest))
    if not found and len(relaxations) > 1 and (needed := _fewest_together(trials, relaxations)):
        # What each pod needs matters more than how many there are.
        order = sorted(needed, key=lambda each: each.kind is ChangeKind.PODS)
        yield Remedy(RemedyKind.REQUEST, *trials.fewest_steps(_furthest(needed), order))


def _is_sensible(relaxation: Relaxation) -> bool:
    # A pod that tolerated the taint of a node that is down, full or starting would not run there.
    if isinstance(relaxation, Toleration):
        return not (is_status_taint(relaxation.taint) or is_startup_taint(relaxation.taint))
    # Kueue's gates keep a pod back until it has quota, so removing one would evade the quota.
    if relaxation.kind is ChangeKind.NO_GATE:
        return not relaxation.subject.startswith("kueue.x-k8s.io/")
    return relaxation.steps > 0


def _fewest_together(trials: Trials, relaxations: list[Relaxation]) -> list[Relaxation]:
    """Empty if the demand does not fit even with all of them."""
    if not trials.fits(_furthest(relaxations)):
        return []
    needed = relaxations
    for relaxation in reversed(relaxations):
        others = [each for each in needed if each is not relaxation]
        if len(needed) > 2 and trials.fits(_furthest(others)):
            needed = others
    pairs = combinations(relaxations, 2) if len(needed) > 2 and len(relaxations) <= _MAX_RELAXATIONS_PAIRED else ()
    return next((list(pair) for pair in pairs if trials.fits(_furthest(list(pair)))), needed)


def _furthest(relaxations: list[Relaxation]) -> Steps:
    return {each: each.steps for each in relaxations}
