"""The words for why a queue's policies allow no more victims."""

from __future__ import annotations

from math import ceil

from moorage_server.plugins.nominated_pods.rooms import first_in_line
from moorage_server.plugins.quota.accounts import QueueAccount, Shortage
from moorage_server.plugins.quota.shares import Share
from moorage_server.plugins.quota.shortages import describe_all, describe_amount
from moorage_server.preemption.reclaim.policy import Policy

_MAX_QUEUES_SHOWN = 3


def why_no_quota(policy: Policy) -> str:
    queue = policy.pending.queue
    wanted = queue.wanted(policy.entries)
    for key, amount in wanted.items():
        if amount > queue.most(key):
            flavor, resource = key
            return (
                f"no eviction can help: it wants {describe_amount(resource, amount)} of {resource}, and {queue.title} "
                f"can have at most {describe_amount(resource, queue.most(key))} in flavor {flavor}"
            )
    shortages = (Shortage(queue, *key, wanted.get(key, 0)) for key in policy.missing)
    with queue.charged([entry for each in policy.pending.kept for entry in each.entries]):
        lacking = describe_all(shortages, policy.pending.ledger)
    lacking += "".join(f", with the quota kept for {first_in_line(each.room)}" for each in policy.pending.kept)
    return f"{lacking}; no allowed eviction frees enough: {_objections(policy)}"


def why_no_room(policy: Policy, is_proven: bool) -> str:
    flavors = " and ".join(sorted({flavor for flavor, _ in policy.wanted}))
    where = f" on the nodes of flavor {flavors}" if flavors else ""
    finding = "no allowed eviction makes room" if is_proven else "the search found no allowed eviction that makes room"
    quota = "could reclaim" if policy.missing else "has"
    return f"{policy.queue.title} {quota} the quota, but {finding}{where}: {_objections(policy, for_room=True)}"


def _objections(policy: Policy, for_room: bool = False) -> str:
    policy.assume(())
    return "; ".join([_within_queue(policy), *_within_cohort(policy, for_room), *_chains(policy)])


def _chains(policy: Policy) -> list[str]:
    would_borrow = policy.would_borrow()
    safe = [each for each in policy.with_long_chains if would_borrow or not policy.outranks(each)]
    return [
        f"{each.refs[0][0]} got its place after {each.chain_length} evictions in a row, and is kept to end that loop"
        for each in safe[:1]
    ]


def _within_queue(policy: Policy) -> str:
    text = f"withinClusterQueue is {policy.preemption.within_cluster_queue}"
    if policy.preemption.within_cluster_queue == "Never":
        return text
    return f"{text}, which at priority {policy.pending.priority} covers {len(policy.own) or 'none'} of its workloads"


def _within_cohort(policy: Policy, for_room: bool) -> list[str]:
    if policy.queue.parent is None:
        return ["it is in no cohort"]
    if policy.preemption.reclaim_within_cohort == "Never":
        return ["reclaimWithinCohort is Never"]
    keys = policy.wanted if for_room else policy.missing
    borrowers = [queue for queue in policy.sides if queue and any(queue.borrowed(key) for key in keys)]
    clauses = [_about_borrower(policy, queue, for_room) for queue in borrowers[:_MAX_QUEUES_SHOWN]]
    if more := len(borrowers) - len(clauses):
        clauses.append(f"{more} more queues borrow")
    return list(dict.fromkeys(clauses)) or ["no other queue of its cohort borrows what it needs"]


def _about_borrower(policy: Policy, queue: QueueAccount, for_room: bool) -> str:
    sides, preemption, priority = policy.sides[queue], policy.preemption, policy.pending.priority
    keys = [key for key in sorted(policy.wanted if for_room else policy.missing) if queue.borrowed(key)]
    if within := next((each for each in sides.theirs if not any(map(each.borrowed, keys))), None):
        return f"{queue.title} borrows only within {within.title}"
    workloads = [each for each in policy.others if each.queue is queue]
    needs_borrowing = policy.would_borrow() and (bool(policy.strategies) or not sides.is_entitled)
    if needs_borrowing and policy.strategies:
        ours, theirs = (policy.share(account) for account in (sides.ours, sides.theirs[-1]))
        if workloads or ours >= theirs:
            return (
                f"{sides.ours.title} would have a share of {_shown(ours)} and {sides.theirs[-1].title} has "
                f"{_shown(theirs)}, for which {' or '.join(policy.strategies)} allows too few victims"
            )
    elif needs_borrowing and preemption.borrow_within_cohort == "Never":
        return "it would borrow itself, and borrowWithinCohort is Never"
    elif needs_borrowing and workloads and not (workloads := list(filter(policy.may_borrow_over, workloads))):
        threshold = preemption.max_priority_threshold
        highest = priority - 1 if threshold is None else min(threshold, priority - 1)
        return f"it would borrow itself, and borrowWithinCohort covers only priorities up to {highest}"
    text = f"{queue.title} borrows {describe_amount(keys[0][1], queue.borrowed(keys[0]))} of {keys[0][1]}"
    if workloads:
        return f"{text}, and loses workloads, of which the policies cover {len(workloads)}, only while it borrows"
    lower = f" of priority below {priority}" if preemption.reclaim_within_cohort == "LowerPriority" else ""
    return f"{text}, but has no workload{lower} that may be evicted"


def _shown(share: Share) -> str:
    return "infinity" if share.is_infinite else str(ceil(share.thousandths))
