"""`moorage serve`, with faults that a signal turns on. With --no-conflict-checks, its commits never conflict."""

import os
import signal
import sys
from collections import Counter
from dataclasses import replace

import redis

from moorage_cli import main
from moorage_server.commit.clusters import Cluster
from moorage_store import StoreUnavailable
from moorage_store.redis.connections import Connection
from moorage_store.redis.store import RedisStore

LOSE_STORE_REPLY, LOSE_CLIENT_REPLY, DIE_AFTER_COMMIT = signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
FAULT_FIRED = "a fault struck"

_armed = Counter()


def _fires(fault):
    if _armed[fault] <= 0:
        return False
    _armed[fault] -= 1
    print(FAULT_FIRED, flush=True)
    return True


def _install_faults():
    call = Connection.call

    def call_and_lose_reply(self, *command, **options):
        reply = call(self, *command, **options)
        if isinstance(reply, list) and reply[:1] == [b"committed"]:
            if _fires(DIE_AFTER_COMMIT):
                os.kill(os.getpid(), signal.SIGKILL)
            if _fires(LOSE_STORE_REPLY):
                raise redis.ConnectionError("the reply was lost")
        return reply

    def losing_reply(write):
        def write_and_lose_reply(*arguments, **options):
            result = write(*arguments, **options)
            if _fires(LOSE_CLIENT_REPLY):
                raise StoreUnavailable("the reply was lost")
            return result

        return write_and_lose_reply

    Connection.call = call_and_lose_reply
    Cluster.write, Cluster.change_lease = losing_reply(Cluster.write), losing_reply(Cluster.change_lease)
    for fault in (LOSE_STORE_REPLY, LOSE_CLIENT_REPLY, DIE_AFTER_COMMIT):
        signal.signal(fault, lambda number, _: _armed.update({number: 5}))


def _remove_conflict_checks():
    commit = RedisStore.commit
    RedisStore.commit = lambda self, cluster, terms: commit(self, cluster, replace(terms, reads=(), exclusive=False))


if __name__ == "__main__":
    _install_faults()
    if "--no-conflict-checks" in sys.argv:
        sys.argv.remove("--no-conflict-checks")
        _remove_conflict_checks()
    main(["serve", *sys.argv[1:]])
