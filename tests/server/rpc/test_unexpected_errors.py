"""A call is answered however its servicer fails."""

import grpc
import pytest

from moorage.v1.cluster_pb2 import DescribeRequest
from moorage.v1.snapshot_pb2 import SnapshotRequest
from tests.e2e.operations.helpers import Api
from tests.support.workers import running_worker


class Panic(BaseException):
    """Like the panic of a Rust extension, such as the YAML parser, it is not an Exception."""


def test_a_panic_ends_its_call_and_frees_its_slot(monkeypatch):
    def panic(_):
        raise Panic

    with running_worker() as worker, Api(worker.address) as api:
        monkeypatch.setattr(worker.clusters, "get", panic)
        unary = api.clusters.Describe.future(DescribeRequest(), timeout=10)
        stream = api.clusters.Snapshot(SnapshotRequest(), timeout=10)
        with pytest.raises(grpc.RpcError):
            next(stream)
        assert [unary.code(), stream.code()] == [grpc.StatusCode.INTERNAL] * 2
        assert not any(limit.in_progress for limit in worker.middleware.limits)
