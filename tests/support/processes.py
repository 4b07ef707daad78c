"""Child processes on loopback."""

import os
import random
import socket
import subprocess
import tempfile
import time
from collections import deque

HOST = "127.0.0.1"

_recent_ports = deque(maxlen=2000)


def free_port():
    """Returns a port below the ephemeral range, so that no outgoing connection takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(11000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        if port not in _recent_ports:
            _recent_ports.append(port)
            return port


def wait_until(condition, what="the condition", *, seconds=60, ignoring=()):
    """Returns the condition's first true value."""
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except ignoring as error:
            last = error
        time.sleep(0.02)
    raise TimeoutError(f"waited {seconds} s for {what}; last saw {last!r}")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Process:
    """Starts at once and, given a port, waits until that listens. As a context manager, it is killed on exit."""

    def __init__(self, *command, port=None, env=None, cwd=None):
        self.command = [str(part) for part in command]
        self.port = port
        self._env = {**os.environ, **(env or {})}
        self._cwd = cwd
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.start()

    def start(self):
        self.popen = subprocess.Popen(
            self.command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, env=self._env, cwd=self._cwd
        )
        try:
            if self.port:
                self.wait_until(lambda: listening(self.port), f"port {self.port}")
        except BaseException:
            self.kill()
            raise

    def wait_until(self, condition, what="the condition", **options):
        """Fails at once, with the process's output, if it exits."""

        def check():
            if self.popen.poll() is not None:
                raise RuntimeError(f"{self.command[0]} exited with {self.popen.returncode}:\n{self.output()[-4000:]}")
            return condition()

        return wait_until(check, what, **options)

    def output(self):
        """Standard output and error so far, over all restarts."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def stop(self, seconds=30):
        """Sends SIGTERM and returns the exit code."""
        self.popen.terminate()
        return self.popen.wait(seconds)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def restart(self):
        self.kill()
        self.start()

    def close(self):
        self.kill()
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
