"""The HTTPS server of `moorage webhook`. It answers each AdmissionReview, and logs and counts what it decided.

It listens even while Moorage or Kubernetes cannot be reached, so that a denial can say why. It is not ready then, so a
Service stops sending it reviews once its readiness probe has failed.
"""

from __future__ import annotations

import asyncio
import base64
import logging
import re
from contextlib import suppress
from http import HTTPStatus

import msgspec
from aiohttp import web
from prometheus_client import Counter, Histogram

from moorage import AsyncClient, FailedPrecondition, MoorageError
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import STABLE_CLAIM_API, claim_api
from moorage_kube.binding.reservation import mirror_margin
from moorage_kube.binding.writer import FIELD_MANAGER
from moorage_kube.monitoring import Address, problem_of, serve
from moorage_kube.webhook.admission import Admission, Allowed, Denied, Outdated, device_names
from moorage_kube.webhook.demands import node_of
from moorage_kube.webhook.lookups import Lookups
from moorage_kube.webhook.tls import TlsFiles
from moorage_kube.webhook.writes import PROBE_STATUS, AllocationWrite, Request, Review, Write, write_of

# A review has an object's old and new version, and the API server takes requests of up to 3 MiB.
_MAX_REVIEW_BYTES = 7 * 2**20
_DEFAULT_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 0.5
_CHECK_SECONDS = 5.0
_SHUTDOWN_GRACE_SECONDS = 10.0
_STARTING = "it is starting"
_RESULTS = ("allowed", "swapped", "denied", "outdated", "error")
_STATUS_REASONS = {
    403: "Forbidden",
    404: "NotFound",
    409: "Conflict",
    PROBE_STATUS: "Locked",
    503: "ServiceUnavailable",
}

_REVIEWS = Counter("moorage_webhook_reviews", "Reviews of writes that give something out.", ["write", "result"])
_DURATION = Histogram("moorage_webhook_review_duration_seconds", "How long those reviews took.")
_log = logging.getLogger("moorage.webhook")


class Webhook:
    """With `audit` it reserves nothing and allows every write unchanged, and only reports what it would have done."""

    def __init__(self, kube: Kubernetes, client: AsyncClient, address: Address, tls: TlsFiles, audit: bool) -> None:
        self.problem = _STARTING
        """Why no write can be judged. Empty if they can."""
        self._kube, self._client, self._address, self._audit = kube, client, address, audit
        self._tls = tls.server_context()
        self._lookups, self._margin = Lookups(kube, STABLE_CLAIM_API, client), 0.0
        # An alert cannot see the first increase of a series that did not exist before.
        for write in ("allocation", "binding"):
            for result in _RESULTS:
                _REVIEWS.labels(write, result)

    async def run(self) -> None:
        """Runs until it is cancelled, and then finishes the reviews that have begun."""
        application = web.Application(client_max_size=_MAX_REVIEW_BYTES)
        application.router.add_post("/admit", self._admit)
        async with serve(application, self._address, _SHUTDOWN_GRACE_SECONDS, self._tls):
            while True:
                with suppress(MoorageError):
                    await self._check()
                await asyncio.sleep(_RETRY_SECONDS if self.problem else _CHECK_SECONDS)

    async def _check(self) -> None:
        """Follows the mirror's margin, and finds where claims are served."""
        try:
            if self.problem:
                self._lookups = Lookups(self._kube, await claim_api(self._kube), self._client)
            self._margin = await mirror_margin(self._client.using(timeout=_CHECK_SECONDS))
        except MoorageError as error:
            if self.problem in ("", _STARTING):
                _log.warning("waiting: %s", problem_of(error))
            self.problem = problem_of(error)
            raise
        if self.problem:
            _log.info("%s the writes of schedulers", "auditing" if self._audit else "reviewing")
        self.problem = ""

    async def _admit(self, http: web.Request) -> web.Response:
        try:
            request = msgspec.json.decode(await http.read(), type=Review).request
            write = write_of(request)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"this is not a valid AdmissionReview: {error}\n") from None
        response: Json = {"allowed": True}
        if write:
            # The API server says how long it will wait. An answer that comes in time can give the reason.
            timeout = re.fullmatch(r"([1-9][0-9]?)s", http.query.get("timeout", ""))
            with _DURATION.time():
                response = await self._respond(request, write, int(timeout[1]) if timeout else _DEFAULT_TIMEOUT_SECONDS)
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = msgspec.json.encode({**review, "response": {"uid": request.uid, **response}})
        return web.Response(body=body, content_type="application/json")

    async def _respond(self, request: Request, write: Write, timeout: int) -> Json:
        try:
            async with asyncio.timeout(0.9 * timeout):
                allowed = await self._judge(request, write)
        except Outdated as error:
            self._report(request, write, "outdated")
            return {"allowed": True} if self._audit else _denial(error.code, f"{write} is outdated: {error}")
        except Denied as error:
            message = f"Moorage {'would deny' if self._audit else 'denies'} {write}: {error}"
            return self._refuse(request, write, "denied", HTTPStatus.FORBIDDEN, message)
        except (MoorageError, TimeoutError) as error:
            message = f"Moorage could not check {write}: {str(error) or 'no answer came in time'}"
            return self._refuse(request, write, "error", HTTPStatus.SERVICE_UNAVAILABLE, message)
        except Exception:
            _log.exception("the review of %s failed", write)
            message = f"Moorage could not check {write}: see the webhook's log"
            return self._refuse(request, write, "error", HTTPStatus.SERVICE_UNAVAILABLE, message)
        response: Json = {} if self._audit else _patch(allowed)
        swap = allowed.node and f"{allowed.node}, which a held plan keeps for the pod,"
        if isinstance(write, AllocationWrite) and allowed.allocation is not None:
            swap = f"{device_names(allowed.allocation)} in place of {device_names(write.allocation)}"
        if swap:
            response["warnings"] = [f"Moorage {'would put' if self._audit else 'puts'} {swap} in {write}"]
            self._report(request, write, "swapped", *response["warnings"])
        else:
            self._report(request, write, "allowed")
        return {"allowed": True, **response}

    async def _judge(self, request: Request, write: Write) -> Allowed:
        changes_nothing, writer_renews = self._audit or request.dry_run, request.field_manager == FIELD_MANAGER
        # What is reserved already can be bound while the mirror restarts, so that no gang is left half bound.
        if self.problem and not (writer_renews and self._margin):
            await self._check()
        admission = Admission(self._client, self._lookups, self._margin, changes_nothing, writer_renews, self.problem)
        try:
            return await admission.judge(write)
        except (Denied, FailedPrecondition) as error:
            # During a review, the scheduler counts the room as taken, and so does not offer it to a held plan's pods.
            if isinstance(error, Denied) and await self._lookups.has_planned_place(_node_of(write)):
                raise
            # The scheduler may have seen a change that the mirror is about to report, such as a new node or the end of
            # a pod. Or another copy has just replaced the pod's reservation.
            await asyncio.sleep(_RETRY_SECONDS)
            return await admission.judge(write)

    def _refuse(self, request: Request, write: Write, result: str, code: int, message: str) -> Json:
        self._report(request, write, result, message)
        return {"allowed": True, "warnings": [message]} if self._audit else _denial(code, message)

    def _report(self, request: Request, write: Write, result: str, message: str = "") -> None:
        if request.dry_run:
            return
        _REVIEWS.labels("allocation" if isinstance(write, AllocationWrite) else "binding", result).inc()
        if message:
            _log.log(logging.WARNING if result == "error" else logging.INFO, "%s", message)


def _node_of(write: Write) -> str:
    return node_of(write.allocation) if isinstance(write, AllocationWrite) else write.node


def _denial(code: int, message: str) -> Json:
    # Clients read the reason to tell whether a write is worth repeating at once.
    return {"allowed": False, "status": {"code": int(code), "reason": _STATUS_REASONS[code], "message": message}}


def _patch(allowed: Allowed) -> Json:
    values = {
        "/metadata/resourceVersion": allowed.pod_version,
        "/target/name": allowed.node,
        "/status/allocation": allowed.allocation,
    }
    patch = [{"op": "add", "path": path, "value": value} for path, value in values.items() if value]
    return {"patchType": "JSONPatch", "patch": base64.b64encode(msgspec.json.encode(patch)).decode()} if patch else {}
