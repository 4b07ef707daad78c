"""Real servers for tests. `python -m tests.support.servers [NAME...]` installs their programs ahead of time."""

import sys

from tests.support.certificates import Certificates
from tests.support.processes import HOST, Process, free_port, listening, wait_until
from tests.support.programs import PACKAGES, program
from tests.support.proxy import Proxy
from tests.support.redis_servers import DURABLE, RedisCluster, RedisServer, ReplicaPair, SentinelSet

__all__ = [
    "DURABLE",
    "HOST",
    "Certificates",
    "Process",
    "Proxy",
    "RedisCluster",
    "RedisServer",
    "ReplicaPair",
    "SentinelSet",
    "free_port",
    "listening",
    "program",
    "wait_until",
]

if __name__ == "__main__":
    for name in sys.argv[1:] or PACKAGES:
        print(program(name), flush=True)
