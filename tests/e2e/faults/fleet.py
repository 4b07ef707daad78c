"""Three worker processes on a Redis under Sentinel, and the faults that can be injected into them."""

import signal
import sys
import time
from contextlib import ExitStack, closing

from redis import RedisError

from moorage_server.admin.audit import audit
from moorage_store import open_store
from tests.e2e.faults import witness, worker
from tests.e2e.faults.caller import Caller, now
from tests.e2e.faults.history import PrimaryTerm
from tests.support.paths import ROOT
from tests.support.servers import DURABLE, HOST, Process, SentinelSet, free_port, wait_until

_LOG = "moorage:{=default}:log"


class Fleet(ExitStack):
    def start(self, random, *flags):
        self._random, self.terms, self.audited = random, [], []
        # The append-only file records the commits, so it is never rewritten. Only `fail_over` may start a failover.
        self.redis = self.enter_context(SentinelSet(down_after_ms=120_000, auto_aof_rewrite_percentage=0, **DURABLE))
        self.workers, self.callers = [], []
        for _ in range(3):
            port = free_port()
            command = (sys.executable, "-m", worker.__name__, "--store", self.redis.url, "--listen", f"{HOST}:{port}")
            self.workers.append(self.enter_context(Process(*command, *flags, port=port, cwd=ROOT)))
            self.callers.append(Caller(f"{HOST}:{port}"))
            self.callback(self.callers[-1].close)

    def end_term(self):
        self.redis.primary.kill()
        self.terms.append(PrimaryTerm(now(), witness.commits_of(self.redis.primary)))

    def audit(self):
        with closing(open_store(self.redis.primary.url)) as store:
            self.audited += map(str, audit(store, "default").faults)

    def kill_worker(self):
        self._random.choice(self.workers).restart()

    def kill_worker_after_a_commit(self):
        self._arm(worker.DIE_AFTER_COMMIT).restart()

    def lose_replies_to_a_worker(self):
        self._arm(worker.LOSE_STORE_REPLY)

    def lose_replies_to_clients(self):
        self._arm(worker.LOSE_CLIENT_REPLY)

    def cut_connections(self):
        self._arm(worker.CUT_CONNECTION)

    def delay_requests(self):
        self._arm(worker.DELAY_REQUEST)

    def delay_replies(self):
        """Goes on until a lease call has found the replica busy."""

        def count():
            return sum(each.output().count(worker.WITHOUT_REPLICA) for each in self.workers)

        before = count()
        wait_until(lambda: self._arm(worker.DELAY_REPLY) and count() > before, "a lease call without the replica")

    def freeze_worker(self):
        """For longer than its priority would last."""
        victim = self._random.choice(self.workers).popen
        victim.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        victim.send_signal(signal.SIGCONT)

    def restart_redis(self):
        self.redis.primary.restart()

    def flush_scripts(self):
        self.redis.primary.call("SCRIPT", "FLUSH")

    def trim_log(self):
        self.redis.primary.call("XTRIM", _LOG, "MAXLEN", 0)

    def exhaust_memory(self):
        primary = self.redis.primary
        before = self._times_full()
        primary.config(maxmemory=1)
        wait_until(lambda: self._times_full() > before + 5, "Redis to refuse commits")
        primary.config(maxmemory=0)

    def fail_over(self):
        """Cuts the replica off, lets commits go on, then kills the primary and has a Sentinel promote the replica."""
        old, new = self.redis.primary, self.redis.replica
        old.sync()
        old.call("ACL", "SETUSER", "default", "-psync", "-sync")
        old.call("CLIENT", "KILL", "TYPE", "replica")
        wanted = _revision(old) + self._random.randint(10, 60)
        wait_until(lambda: _revision(old) >= wanted, "commits to lose")
        self.end_term()
        wait_until(
            lambda: self._is_promoted(new), "every Sentinel to name the replica", seconds=180, ignoring=RedisError
        )
        self.redis.primary, self.redis.replica = new, old
        # It must not come back as a primary, even for a moment: its commits would not be recorded.
        old.command += ["--replicaof", HOST, str(new.port)]
        old.start()
        del old.command[-3:]
        old.follow(new)

    FAULTS = (
        kill_worker,
        kill_worker_after_a_commit,
        lose_replies_to_a_worker,
        lose_replies_to_clients,
        cut_connections,
        delay_requests,
        delay_replies,
        freeze_worker,
        restart_redis,
        flush_scripts,
        trim_log,
        exhaust_memory,
        fail_over,
    )

    def _is_promoted(self, replica):
        """Asks for it again if need be: on a busy machine a failover can time out, or go ahead with its reply lost."""
        sentinels, service = self.redis.sentinels, self.redis.SERVICE
        ports = [int(sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)[1]) for sentinel in sentinels]
        if replica.port not in ports:
            sentinels[0].call("SENTINEL", "FAILOVER", service)
        return set(ports) == {replica.port}

    def _arm(self, fault):
        victim = self._random.choice(self.workers)
        before = victim.output().count(worker.FAULT_FIRED)
        victim.popen.send_signal(fault)
        wait_until(lambda: victim.output().count(worker.FAULT_FIRED) > before, "the fault to strike")
        time.sleep(0.05)
        return victim

    def _times_full(self):
        return self.redis.primary.client.info("errorstats").get("errorstat_OOM", {}).get("count", 0)


def _revision(server):
    return int(server.client.xinfo_stream(_LOG)["last-generated-id"].partition(b"-")[0])
