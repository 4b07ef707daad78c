import re
import subprocess
import sys

from tests.clients.kubernetes.helpers import ONE_PLANE, ROOT, devices_of

pytestmark = ONE_PLANE


def test_the_scheduler_in_the_manual_binds_what_fits(plane, sandbox, installation, tmp_path):
    sandbox.scheduler = "mine"
    objects = [*sandbox.node("a", 1), sandbox.claim("shared"), sandbox.claim("spare")]
    pods = [sandbox.pod(name, claims=[claim]) for name, claim in (("p1", "shared"), ("p2", "shared"), ("p3", "spare"))]
    plane.create(*objects, *pods)
    installation.wait_for(*objects, *pods)
    installation.wait_until_ready()
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks/write-a-scheduler.md").read_text(), re.DOTALL)
    environment = {**plane.environment, "MOORAGE_SERVER": installation.worker.address, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert list(map(sandbox.node_of, pods)) == ["a", "a", ""]
    assert list(map(devices_of, sandbox.claims())) == [[(f"{sandbox.name}-a", "gpu-0")], []]
    assert "p3 is not placed" in done.stdout
