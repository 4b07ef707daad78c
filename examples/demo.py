"""A short tour that runs the real commands: start a server, load a GPU cluster, explain a pending pod, reserve GPUs."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import moorage

ROOT = Path(__file__).resolve().parent.parent
MOORAGE = [sys.executable, "-m", "moorage"]
# Settings that are meant for a real deployment must not reach the demo.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("MOORAGE_")}

# Each step has a caption, a command, and the exit code that it must give.
STEPS = [
    ("Load five nodes in two racks, with their GPUs and pods.", "apply -f examples/cluster.yaml", 0),
    ("Ten H100s are free. So why is this pod pending?", "why ml/finetune", 1),
    ("Reserve two GPUs on one NUMA node, and half of another GPU.", "reserve -f examples/pods.yaml --owner demo", 0),
    ("Nobody else can have them now.", "snapshot --section nodes --section claims", 0),
]


def run_steps(address: str) -> None:
    settings = {**ENVIRONMENT, "MOORAGE_SERVER": address}
    for comment, command, expected in STEPS:
        print(f"\n# {comment}\n$ moorage {command}", flush=True)
        code = subprocess.run([*MOORAGE, *shlex.split(command)], cwd=ROOT, env=settings, check=False).returncode
        if code != expected:
            sys.exit(f"`moorage {command}` exited with {code}, not {expected}")


def wait_for(worker: subprocess.Popen[bytes], address: str, log: Path) -> None:
    with moorage.Client(address, retries=2) as client:
        for _ in range(300):
            try:
                client.list_clusters()
                return
            except moorage.Unavailable:
                if worker.poll() is not None:
                    break
    sys.exit(f"The worker did not start:\n{log.read_text()}")


def main() -> None:
    # A private Unix socket keeps the demo away from any real server. A socket's path must be short, hence /tmp.
    with tempfile.TemporaryDirectory(prefix="moorage-", dir="/tmp") as folder:
        address, log = f"unix:{folder}/socket", Path(folder, "worker.log")
        serve = ["serve", "--store", "sqlite:///moorage.db", "--listen", address]
        print(f"# Start a worker on the embedded store, in a temporary folder.\n$ moorage {shlex.join(serve)} &")
        with log.open("wb") as output:
            worker = subprocess.Popen([*MOORAGE, *serve], cwd=folder, env=ENVIRONMENT, stdout=output, stderr=output)
        try:
            wait_for(worker, address, log)
            run_steps(address)
        finally:
            worker.terminate()
            worker.wait()


if __name__ == "__main__":
    main()
