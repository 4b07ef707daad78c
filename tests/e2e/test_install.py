"""The two distributions as users get them, each in a new environment."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.workers import running_worker

pytestmark = pytest.mark.slow

PARTS = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    ".gitignore",
    "cli",
    "clients/kubernetes",
    "clients/python",
    "server",
    "store",
    "examples",
)


def call(*command, cwd, code=0):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_", "MOORAGE_"))
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    (folder / "source").mkdir()
    for part in PARTS:
        if (ROOT / part).is_dir():
            shutil.copytree(ROOT / part, folder / "source" / part, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / part, folder / "source")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        call(*git, *words, cwd=folder / "source")
    shutil.copytree(ROOT / "examples", folder / "examples")
    # The two installs of the whole project share this environment, so that its dependencies are installed once.
    venv.create(folder / "venv", symlinks=True)
    return folder


def pip_for(python):
    return [sys.executable, "-m", "pip", "--python", python, "--quiet", "--disable-pip-version-check"]


def install_and_run_the_main_job(home, requirement):
    python = home / "venv/bin/python"
    pip = pip_for(python)
    call(*pip, "uninstall", "--yes", "moorage", cwd=home)
    call(*pip, "install", "--no-compile", requirement, cwd=home)
    package = Path(call(python, "-c", "import moorage; print(moorage.__file__)", cwd=home).strip()).parent
    assert package.is_relative_to(home / "venv")
    assert (package / "py.typed").exists()
    shown = call(python, "examples/demo.py", cwd=home)
    assert all(text in shown for text in ("$ moorage reserve", "gpu-0, gpu-1", "Reserved as", "(32Gi short)"))
    offline = call("venv/bin/moorage", "why", "--cluster-file", "examples/cluster.yaml", cwd=home, code=1)
    assert "ml/finetune does not fit" in offline


def test_the_wheel_runs_the_main_job(home):
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source", cwd=home)
    install_and_run_the_main_job(home, next(home.glob("dist/*.whl")))


def test_an_install_from_a_git_url_runs_the_main_job(home):
    install_and_run_the_main_job(home, f"git+{(home / 'source').as_uri()}")


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def test_the_two_distributions_have_one_version():
    for field in ("version", "requires-python"):
        assert project("clients/python")[field] == project(".")[field]


USE_THE_CLIENT = """
import asyncio, sys
from pathlib import Path
import moorage

with moorage.Client(sys.argv[1]) as client:
    client.apply(Path("examples/cluster.yaml"))
    with client.lease(Path("examples/pods.yaml")) as held:
        for decision in held.decisions:
            print(*(claim.allocation["devices"]["results"][0]["device"] for claim in decision.claims))

async def watch_until_closed():
    client = moorage.AsyncClient(sys.argv[1])
    async for _ in client.watch():
        await client.close()

asyncio.run(asyncio.wait_for(watch_until_closed(), 30))
"""
# The oldest grpcio has no wheel for a newer Python, and building it takes too long.
OLDEST = [
    requirement.replace(">=", "==")
    for requirement in project("clients/python")["dependencies"]
    if sys.version_info < (3, 12) or requirement.startswith("protobuf")
]


@pytest.mark.parametrize("pins", [[], OLDEST], ids=["newest libraries", "oldest libraries"])
def test_the_client_alone_is_small_and_reserves_a_gpu(home, tmp_path, pins):
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin/python"
    url = f"git+{(home / 'source').as_uri()}#subdirectory=clients/python"
    call(*pip_for(python), "install", url, *pins, cwd=home)
    assert sum(path.stat().st_size for path in (tmp_path / "lib").rglob("*")) < 40e6
    with running_worker() as worker:
        assert "gpu-0" in call(python, "-c", USE_THE_CLIENT, worker.address, cwd=home).split()
    command = subprocess.run([python, "-I", "-m", "moorage"], capture_output=True, text=True, check=False)
    assert (command.returncode != 0, "Traceback" in command.stderr, "install" in command.stderr) == (True, False, True)
