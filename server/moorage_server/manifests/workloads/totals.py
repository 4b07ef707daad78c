"""The limits on a demand's size, which are checked before any workload is expanded."""

from __future__ import annotations

from dataclasses import dataclass

from moorage_server.model.errors import InvalidInput

MAX_DEMAND_PODS = 10_000
MAX_VOLUME_CLAIMS = 50_000
MAX_TEMPLATES = 20_000
"""Many TrainJobs can each have a runtime's templates read again, although those make no pods."""
MAX_EXPANDED_BYTES = 128 * 1024 * 1024


@dataclass(slots=True)
class DemandTotals:
    """What the documents read so far will expand into."""

    pods: int = 0
    volume_claims: int = 0
    size: int = 0
    templates: int = 0

    def add(self, pods: int, volume_claims: int = 0, size: int = 0, templates: int = 0) -> None:
        """Raises InvalidInput if a limit is passed."""
        self.pods += pods
        self.volume_claims += volume_claims
        self.size += size
        self.templates += templates
        _check(self.pods, MAX_DEMAND_PODS, "pods")
        _check(self.volume_claims, MAX_VOLUME_CLAIMS, "volume claims")
        _check(self.size, MAX_EXPANDED_BYTES, "bytes")
        _check(self.templates, MAX_TEMPLATES, "pod templates")


def _check(total: int, limit: int, noun: str) -> None:
    if total > limit:
        raise InvalidInput("", f"brings the request to {total:,} {noun}", f"ask for at most {limit:,} at a time")
