"""A TCP proxy on loopback that tests put in front of Redis, to lose or delay chosen requests and replies."""

import select
import socket
import threading
from contextlib import suppress

from tests.support.processes import HOST


class Proxy:
    """Forwards to `target`, a port that may be changed.

    Faults are planned in order, and each applies once, to the next request that contains the bytes `matching`. `faults`
    counts those that have happened.
    """

    def __init__(self, target):
        self.target = target
        self.faults = 0
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}"
        self._lock = threading.Lock()
        self._planned = []
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def drop_reply(self, matching=b"", then=lambda: None):
        """The server gets the request and answers. Then `then` runs, and the client is cut off without the answer."""

        def fault(request, server):
            server.sendall(request)
            server.recv(1)
            then()
            return False

        self._planned.append((matching, fault))

    def drop_request(self, matching=b""):
        """The client is cut off. Returns a list that receives the request, for a test to deliver late."""
        lost = []
        self._planned.append((matching, lambda request, _: lost.append(request)))
        return lost

    def before(self, matching, action):
        """Runs `action`, then lets the request through."""

        def fault(request, server):
            action()
            server.sendall(request)
            return True

        self._planned.append((matching, fault))

    def _next_fault(self, request):
        with self._lock:
            if self._planned and self._planned[0][0] in request:
                self.faults += 1
                return self._planned.pop(0)[1]
        return None

    def _accept(self):
        with self._listener:
            while not self._closed.is_set():
                if select.select([self._listener], [], [], 0.02)[0]:
                    threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection((HOST, self.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closed.is_set():
                for source in select.select([client, server], [], [], 0.02)[0]:
                    if not (data := source.recv(2**20)):
                        return
                    if source is server:
                        client.sendall(data)
                    elif fault := self._next_fault(data):
                        if not fault(data, server):
                            return
                    else:
                        server.sendall(data)

    def close(self):
        self._closed.set()
        self._acceptor.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
