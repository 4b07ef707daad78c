"""`moorage check`: verifies from a cluster's stored records that nothing has been given out twice.

It checks that every record can be decoded, that the records agree with each other, and that no node, device or volume
is used beyond its limit. It also notes each *hold* (what is reserved for one pod) that no longer fits or waits for a
preemption. It only reads, and sees a single revision of the cluster, so servers may keep writing.
"""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.admin.cluster_records import ClusterRecords, read_record
from moorage_server.admin.device_use import count_device_use
from moorage_server.admin.findings import Finding, FindingKind, Report
from moorage_server.admin.node_use import count_node_use
from moorage_server.admin.placed_pods import pods_on_nodes
from moorage_server.admin.references import inconsistencies
from moorage_server.admin.usage import UsageTotals
from moorage_server.admin.volume_use import count_volume_use
from moorage_server.state import keys
from moorage_server.state.codec import UnreadableRecord
from moorage_store import Damaged, Store, StoreSnapshot


def audit(store: Store, cluster: str) -> Report:
    """Check one cluster. Damage is reported as a fault, not raised."""
    try:
        image = store.load(cluster)
    except Damaged as error:
        fault = Finding(FindingKind.UNREADABLE, "the cluster", str(error))
        return Report(cluster, revision=0, records=0, faults=[fault], notes=[])
    findings = sorted(_findings(image))
    faults = [finding for finding in findings if finding.kind.is_fault]
    notes = [finding for finding in findings if not finding.kind.is_fault]
    return Report(cluster, image.position.revision, len(image.records), faults, notes)


def _findings(image: StoreSnapshot) -> Iterator[Finding]:
    records = ClusterRecords()
    for key, (version, value) in sorted(image.records.items()):
        try:
            records.add(read_record(key, value))
        except UnreadableRecord as error:
            yield Finding(FindingKind.UNREADABLE, key, error.problem)
        if not 0 < version <= image.position.revision:
            yield Finding(FindingKind.INCONSISTENT, key, f"its version, {version}, is not a revision of the cluster")
    yield from inconsistencies(records)
    usage, pods = UsageTotals(), list(pods_on_nodes(records))
    count_node_use(records, pods, usage)
    count_device_use(records, pods, usage)
    count_volume_use(records, pods, usage)
    yield from usage.excesses()
    for hold in records.holds:
        if hold.displaced:
            yield Finding(FindingKind.DISPLACED, keys.hold_key(hold), hold.displaced)
        elif victims := ", ".join(victim.key for victim in hold.victims):
            yield Finding(FindingKind.NOMINATED, keys.hold_key(hold), f"its victims are {victims}")
