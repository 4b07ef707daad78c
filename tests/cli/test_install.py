"""The package as users get it. The two tests share one new environment, so that dependencies are installed once."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.paths import ROOT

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
    shutil.copytree(ROOT / "examples", folder / "examples")
    venv.create(folder / "venv", symlinks=True)
    return folder


def install_and_run_the_main_job(home, requirement):
    python = home / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--quiet", "--disable-pip-version-check"]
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
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        call(*git, *words, cwd=home / "source")
    install_and_run_the_main_job(home, f"git+{(home / 'source').as_uri()}")
