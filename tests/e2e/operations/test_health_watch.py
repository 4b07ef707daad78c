import time

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from moorage.v1.cluster_pb2 import DescribeRequest
from moorage.v1.cluster_pb2_grpc import ClusterServiceStub
from tests.support.workers import running_worker


def test_a_watch_that_closes_while_another_is_being_answered_does_not_stop_the_worker():
    with running_worker() as worker, grpc.insecure_channel(worker.address) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        next(watch)
        # As it is held while a status is being sent.
        with worker.health._lock:
            watch.cancel()
            time.sleep(0.1)
            assert ClusterServiceStub(channel).Describe(DescribeRequest(), timeout=10).feature_gates
