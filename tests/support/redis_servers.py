"""Real Redis servers, alone and in groups. Each is a context manager, and is ready when it is constructed."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import HOST, Process, free_port, wait_until
from tests.support.programs import program

DURABLE = {"appendonly": "yes", "appendfsync": "always"}
"""Settings with which a kill loses nothing: `RedisServer(**DURABLE)`."""


class RedisServer(Process):
    """One server process. Other keywords are Redis settings, with _ for -. By default nothing is persisted."""

    def __init__(self, name="redis-server", *, password=None, certificates=None, sentinel=None, **settings):
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self.folder = Path(self._folder.name)
        port, tls = free_port(), {}
        own = {"bind": HOST, "port": port, "dir": self.folder}
        if not sentinel:
            own |= {"save": '""', "repl_diskless_sync_delay": 0}
        if password:
            own |= {"requirepass": f'"{password}"'}
        if certificates:
            own |= {"port": 0, "tls_port": port, "tls_ca_cert_file": certificates.ca, "tls_replication": "yes"}
            own |= {"tls_cert_file": certificates.server_cert, "tls_key_file": certificates.server_key}
            tls = {
                "ssl_ca_certs": certificates.ca,
                "ssl_certfile": certificates.client_cert,
                "ssl_keyfile": certificates.client_key,
            }
        lines = [f"{key.replace('_', '-')} {value}" for key, value in (own | settings).items()]
        file = self.folder / "redis.conf"
        file.write_text("\n".join([*lines, *(f"sentinel {line}" for line in sentinel or ()), ""]))

        self.address = f"{HOST}:{port}"
        self.query = f"?{urlencode(tls, quote_via=quote)}" if tls else ""
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis{'s' if tls else ''}://{login}{self.address}{self.query}"
        retry = Retry(NoBackoff(), 1)
        self.client = redis.Redis(HOST, port, password=password, protocol=2, retry=retry, ssl=bool(tls), **tls)
        super().__init__(program(name), file, *(["--sentinel"] if sentinel else []), port=port)

    def start(self):
        super().start()
        self.wait_until(self.client.ping, "Redis to answer", ignoring=redis.ConnectionError)

    def call(self, *command):
        return self.client.execute_command(*command)

    def flush(self):
        self.client.flushall()

    def config(self, **settings):
        for key, value in settings.items():
            self.client.config_set(key.replace("_", "-"), value)

    def follow(self, primary):
        """Becomes a replica, and waits until it has the primary's data and receives its writes."""
        self.call("REPLICAOF", HOST, primary.port)
        self.wait_until(lambda: self.client.info("replication")["master_link_status"] == "up", "the first sync")
        primary.sync()

    def sync(self):
        """Waits until a replica has everything written so far."""
        pipeline = self.client.pipeline(transaction=False)
        self.wait_until(lambda: pipeline.publish("sync", "").wait(1, 200).execute()[1], "a replica to catch up")

    def promote(self):
        self.call("REPLICAOF", "NO", "ONE")

    def close(self):
        self.client.close()
        super().close()
        self._folder.cleanup()


class _Group(ExitStack):
    """Several servers that are closed together. A subclass starts them in `_start`."""

    def __init__(self, **settings):
        super().__init__()
        try:
            self._start(**settings)
        except BaseException:
            self.close()
            raise

    def _server(self, **settings):
        return self.enter_context(RedisServer(**settings))


class ReplicaPair(_Group):
    def _start(self, **settings):
        if password := settings.get("password"):
            settings["masterauth"] = f'"{password}"'
        self.primary, self.replica = self._server(**settings), self._server(**settings)
        self.replica.follow(self.primary)
        self.url = self.primary.url


class SentinelSet(ReplicaPair):
    """A primary, a replica and three Sentinels."""

    SERVICE = "moorage"

    def _start(self, down_after_ms=5000, sentinel_password=None, **settings):
        super()._start(**settings)
        lines = [
            f"monitor {self.SERVICE} {HOST} {self.primary.port} 2",
            f"down-after-milliseconds {self.SERVICE} {down_after_ms}",
            f"failover-timeout {self.SERVICE} 3000",
        ]
        if password := settings.get("password"):
            lines.append(f'auth-pass {self.SERVICE} "{password}"')
        access = {"password": sentinel_password, "certificates": settings.get("certificates")}
        self.sentinels = [self._server(sentinel=lines, **access) for _ in range(3)]
        hosts = ",".join(sentinel.address for sentinel in self.sentinels)
        self.url = self.primary.url.replace("://", "+sentinel://").replace(
            self.primary.address, f"{hosts}/{self.SERVICE}"
        )

    def await_quorum(self):
        """Waits until the Sentinels could fail over by themselves."""

        def ready(sentinel):
            state = sentinel.client.sentinel_master(self.SERVICE)
            return state["num-other-sentinels"] == 2 and state["num-slaves"] == 1

        wait_until(lambda: all(map(ready, self.sentinels)), "the Sentinels to discover each other")

    def fail_over(self):
        """Has a Sentinel promote the replica. The old primary, if it runs, learns of that only seconds later."""
        ask = self.sentinels[0].call
        wait_until(
            lambda: ask("SENTINEL", "FAILOVER", self.SERVICE),
            "a replica that can be promoted",
            ignoring=redis.ResponseError,
        )
        self.await_failover()

    def await_failover(self):
        def named(sentinel):
            return int(sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.SERVICE)[1]) == self.replica.port

        wait_until(lambda: named(self.sentinels[0]), "the failover")
        self.primary, self.replica = self.replica, self.primary


class RedisCluster(_Group):
    """Three primaries that share the slots evenly."""

    def _start(self, **settings):
        self._settings = {"cluster_enabled": "yes", **settings}
        self.nodes = []
        for index in range(3):
            node = self._join()
            node.call("CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1)
        self._await_agreement()
        hosts = ",".join(node.address for node in self.nodes)
        self.url = self.nodes[0].url.replace("://", "+cluster://").replace(self.nodes[0].address, hosts)

    def _join(self):
        bus_port = free_port()
        node = self._server(cluster_port=bus_port, **self._settings)
        node.call("CLUSTER", "SET-CONFIG-EPOCH", len(self.nodes) + 1)
        for other in self.nodes:
            other.call("CLUSTER", "MEET", HOST, node.port, bus_port)
        self.nodes.append(node)
        return node

    def _await_agreement(self):
        def agrees(node):
            members = node.call("CLUSTER", "NODES")
            known = members.count(b"\n") == len(self.nodes) and b"handshake" not in members
            return known and b"cluster_state:ok" in node.call("CLUSTER", "INFO")

        wait_until(lambda: all(map(agrees, self.nodes)), "the cluster to form")

    def owner(self, slot):
        ranges = self.nodes[0].call("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def add_replica(self, primary):
        replica = self._join()
        self._await_agreement()
        replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
        primary.sync()
        return replica

    def migrate(self, slot):
        """Moves a slot to another node, yielding after the start, after each key, and at the end."""
        source = self.owner(slot)
        target = next(node for node in self.nodes if node is not source)
        target_id = target.call("CLUSTER", "MYID")
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        yield "started"
        keys = source.call("CLUSTER", "GETKEYSINSLOT", slot, 1000)
        for key in keys:
            source.call("MIGRATE", HOST, target.port, key, 0, 5000)
            yield "all keys moved" if key == keys[-1] else "some keys moved"
        for node in sorted(self.nodes, key=lambda node: node is not target):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        yield "finished"
