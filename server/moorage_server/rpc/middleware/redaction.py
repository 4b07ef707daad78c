"""Removes the names of other namespaces' objects from the answers to a caller that is limited to some namespaces.

Explanations are written deep in the plugins and stored for retries, with no knowledge of who will read them. They name
an object as "namespace/name", so every word of that form is hidden here unless it is known to be harmless. That also
covers a rule that is added later.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from google.protobuf.message import Message

from moorage.v1.change_pb2 import Change
from moorage.v1.common_pb2 import ObjectRef
from moorage_server.rpc.middleware.access import Caller
from moorage_server.rpc.middleware.namespace_limit import messages_in

HIDDEN = "(hidden)"
PROSE_FIELDS = frozenset({"displaced", "ended", "inactive_because", "lacking", "message", "subject", "waiting_for"})
"""The fields of responses in which the server's own sentences may name any object."""

# A namespace has no dot, which tells these from label keys, resources and drivers such as "nvidia.com/gpu". A gang's
# name need not be an object's: it may be a label's value, or have its owner's kind, as in "ml/Job/train".
_NAMESPACED_NAME = re.compile(r"(?<![\w./-])(?P<namespace>[a-z0-9-]+)/\w(?:[\w./-]*\w)?")
_RATIO_OR_PORT = re.compile(r"\d+/(?:\d+|UDP|SCTP)")


def redact_text(caller: Caller, text: str, domains: Collection[str] = ()) -> str:
    """`domains` are paths of topology domains, such as "block-1/rack-2", which look like names and are kept."""

    def shown(found: re.Match[str]) -> str:
        harmless = caller.may_use(found["namespace"]) or found[0] in domains or _RATIO_OR_PORT.fullmatch(found[0])
        return found[0] if harmless else HIDDEN

    return _NAMESPACED_NAME.sub(shown, text)


def redact_response(caller: Caller, response: Message) -> None:
    messages = list(messages_in(response))
    domains = {getattr(message, "domain", "") for message in messages}
    for message in messages:
        if isinstance(message, ObjectRef) and message.namespace and not caller.may_use(message.namespace):
            message.namespace, message.name, message.uid = HIDDEN, HIDDEN, ""
        # A change's subject, such as "queue/flavor/cpu", only looks like a name. It is about the caller's own pods.
        for field, value in () if isinstance(message, Change) else message.ListFields():
            if field.name in PROSE_FIELDS:
                setattr(message, field.name, redact_text(caller, value, domains))
            elif field.name == "holders":
                value[:] = [holder for holder in value if caller.may_use(holder.partition("/")[0])]
