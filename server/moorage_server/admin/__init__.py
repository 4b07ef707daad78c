"""`moorage check`, `export` and `import`: the commands that open a store directly, without a server.

- `audit` checks a cluster's stored records, and reports what it finds with the types in `findings`.
- `cluster_records` decodes the records for it, and `references` checks that they agree with each other.
- `placed_pods` lists the pods on nodes. `node_use`, `device_use` and `volume_use` enter what they use in `usage`,
  which finds whatever is used beyond its limit.
- `transfer` reads clusters from a store and writes them to another. `export_file` is the file in between.

The CLI imports only the names below.
"""

from moorage_server.admin.audit import audit
from moorage_server.admin.export_file import Records, read_export, write_export
from moorage_server.admin.findings import Report
from moorage_server.admin.transfer import chosen_clusters, import_clusters, records_of
from moorage_server.model.call_errors import NotFoundError, PreconditionFailed
from moorage_server.model.errors import InvalidInput

__all__ = [
    "InvalidInput",
    "NotFoundError",
    "PreconditionFailed",
    "Records",
    "Report",
    "audit",
    "chosen_clusters",
    "import_clusters",
    "read_export",
    "records_of",
    "write_export",
]
