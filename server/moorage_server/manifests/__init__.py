"""Turns manifests into the typed objects of `moorage_server.model`. Bad input raises InvalidInput.

`parse_text` splits YAML or JSON into dicts. `read_object` validates one of them and builds its object, and
`read_demand` reads the pods that a caller wants placed, expanding workloads into their pods. `unpack_object` rebuilds
an object from its stored bytes.
"""

from moorage_server.manifests.admission import POD_CLAIM_ANNOTATION, admit, claim_from_template
from moorage_server.manifests.claims import read_allocation
from moorage_server.manifests.demand import read_demand
from moorage_server.manifests.limits import MAX_REQUEST_OBJECTS, MAX_TEXT_BYTES
from moorage_server.manifests.objects import (
    API_VERSIONS,
    KINDS,
    NAMESPACED,
    Skipped,
    describe,
    kind_of,
    read_object,
    same_content,
    unpack_object,
)
from moorage_server.manifests.pod_fields import POD_SPEC_FIELDS, Treatment
from moorage_server.manifests.selectors import read_expression, read_label_selector, read_taint
from moorage_server.manifests.text import flatten, parse_text
from moorage_server.manifests.workloads.totals import MAX_DEMAND_PODS
from moorage_server.model.errors import InvalidInput

__all__ = [
    "API_VERSIONS",
    "KINDS",
    "MAX_DEMAND_PODS",
    "MAX_REQUEST_OBJECTS",
    "MAX_TEXT_BYTES",
    "NAMESPACED",
    "POD_CLAIM_ANNOTATION",
    "POD_SPEC_FIELDS",
    "InvalidInput",
    "Skipped",
    "Treatment",
    "admit",
    "claim_from_template",
    "describe",
    "flatten",
    "kind_of",
    "parse_text",
    "read_allocation",
    "read_demand",
    "read_expression",
    "read_label_selector",
    "read_object",
    "read_taint",
    "same_content",
    "unpack_object",
]
