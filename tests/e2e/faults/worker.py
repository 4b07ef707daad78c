"""`moorage serve`, with faults that a signal turns on. With --no-conflict-checks, its commits never conflict."""

import os
import random
import signal
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import hiredis
import redis
from msgspec.structs import replace

from moorage_cli import main
from moorage_server.commit import clusters
from moorage_server.commit.clusters import Cluster
from moorage_store import StoreUnavailable
from moorage_store.redis.connections import Connection
from moorage_store.redis.store import RedisStore

LOSE_STORE_REPLY, LOSE_CLIENT_REPLY, DIE_AFTER_COMMIT = signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
CUT_CONNECTION, DELAY_REQUEST, DELAY_REPLY = signal.SIGURG, signal.SIGVTALRM, signal.SIGWINCH
FAULT_FIRED = "a fault struck"
WITHOUT_REPLICA = "a lease call did without the replica"

_armed = Counter()


def _fires(fault):
    if _armed[fault] <= 0:
        return False
    _armed[fault] -= 1
    print(FAULT_FIRED, flush=True)
    return True


def _deliver(address, request):
    with suppress(OSError), socket.create_connection(address, timeout=5) as late:
        late.sendall(request)
        late.recv(1)


def _disturb_request(connection, command):
    """The worker sees its connection cut. Redis gets half the request, all of it, or all of it later."""
    link, request = connection._connection, hiredis.pack_command(command)
    if _fires(CUT_CONNECTION):
        link.send_packed_command([request[: random.choice((len(request) // 2, None))]], check_health=False)
    elif _fires(DELAY_REQUEST):
        threading.Timer(random.uniform(0, 0.5), _deliver, ((link.host, link.port), request)).start()
    else:
        return
    link.disconnect()
    raise redis.ConnectionError("the connection was cut")


def _install_faults():
    call, run_without_replica = Connection.call, clusters.run_without_replica

    def call_with_faults(self, *command, **options):
        if command[0] == b"EVALSHA" and random.random() < 0.3:
            _disturb_request(self, command)
        reply = call(self, *command, **options)
        if _fires(DELAY_REPLY):
            time.sleep(0.3)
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

    def report_and_run_without_replica(*arguments):
        print(WITHOUT_REPLICA, flush=True)
        return run_without_replica(*arguments)

    Connection.call, clusters.run_without_replica = call_with_faults, report_and_run_without_replica
    Cluster.write, Cluster.change_lease = losing_reply(Cluster.write), losing_reply(Cluster.change_lease)
    for fault in (LOSE_STORE_REPLY, LOSE_CLIENT_REPLY, DIE_AFTER_COMMIT, CUT_CONNECTION, DELAY_REQUEST, DELAY_REPLY):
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
