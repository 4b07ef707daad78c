"""Audits a cluster from its raw records. It only reads, and sees one revision, so workers may go on writing."""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.admin.contents import Contents, read_record
from moorage_server.admin.device_use import count_devices
from moorage_server.admin.findings import Finding, Kind, Report
from moorage_server.admin.ledger import Ledger
from moorage_server.admin.node_use import count_nodes
from moorage_server.admin.placed_pods import tenants_of
from moorage_server.admin.references import inconsistencies
from moorage_server.admin.volume_use import count_volumes
from moorage_server.state import keys
from moorage_server.state.codec import UnreadableRecord
from moorage_store import Damaged, Image, Store


def audit(store: Store, cluster: str) -> Report:
    try:
        image = store.load(cluster)
    except Damaged as error:
        return Report(cluster, 0, 0, [Finding(Kind.UNREADABLE, "the cluster", str(error))], [])
    findings = sorted(_findings(image))
    faults = [finding for finding in findings if finding.kind.is_fault]
    notes = [finding for finding in findings if not finding.kind.is_fault]
    return Report(cluster, image.position.revision, len(image.records), faults, notes)


def _findings(image: Image) -> Iterator[Finding]:
    contents = Contents()
    for key, (version, value) in sorted(image.records.items()):
        try:
            contents.add(read_record(key, value))
        except UnreadableRecord as error:
            yield Finding(Kind.UNREADABLE, key, str(error).removesuffix("; run `moorage check`"))
        if not 0 < version <= image.position.revision:
            yield Finding(Kind.INCONSISTENT, key, f"its version, {version}, is not a revision of the cluster")
    yield from inconsistencies(contents)
    ledger, tenants = Ledger(), list(tenants_of(contents))
    for count in (count_nodes, count_devices, count_volumes):
        count(contents, tenants, ledger)
    yield from ledger.excesses()
    for hold in contents.holds:
        if hold.displaced:
            yield Finding(Kind.DISPLACED, keys.hold_key(hold), hold.displaced)
        elif victims := ", ".join(victim.key for victim in hold.victims):
            yield Finding(Kind.NOMINATED, keys.hold_key(hold), f"its victims are {victims}")
