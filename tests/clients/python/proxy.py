"""A gRPC proxy in front of a real worker. It records calls, and makes chosen ones fail."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


class FaultyProxy(grpc.GenericRpcHandler):
    def __init__(self, worker_address, certificates=None, port=0):
        self.calls = []
        self.metadata = {}
        self._faults = defaultdict(list)
        unlimited = [("grpc.max_receive_message_length", -1)]
        self._worker = grpc.insecure_channel(worker_address, unlimited)
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[self], options=unlimited)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        if certificates:
            files = (certificates.server_key, certificates.server_cert, certificates.ca)
            key, chain, ca = (Path(file).read_bytes() for file in files)
            credentials = grpc.ssl_server_credentials([(key, chain)], ca, require_client_auth=True)
            self.port = self._server.add_secure_port(f"127.0.0.1:{port}", credentials)
        else:
            self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{self.port}"
        self._server.start()

    def refuse(self, method, code=UNAVAILABLE, times=1):
        """The worker never sees the call."""
        self._faults[method] += [(code, None)] * times

    def lose_reply(self, method, code=UNAVAILABLE, times=1, after=0):
        """The worker answers, and the caller gets only the first `after` messages."""
        self._faults[method] += [(code, after)] * times

    def report_unhealthy(self):
        self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)

    def service(self, details):
        if "moorage" not in details.method:
            return None
        return grpc.stream_stream_rpc_method_handler(lambda *call: self._relay(details.method, *call))

    def _relay(self, path, requests, context):
        method = path.rpartition("/")[2]
        self.calls.append(method)
        self.metadata = dict(context.invocation_metadata())
        code, after = self._faults[method].pop(0) if self._faults[method] else (None, -1)
        if after is None:
            context.abort(code, "refused on purpose")
        answers = self._worker.stream_stream(path)(requests)
        context.add_callback(answers.cancel)
        try:
            for count, answer in enumerate(answers):
                if count == after:
                    context.abort(code, "lost on purpose")
                yield answer
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._worker.close()
