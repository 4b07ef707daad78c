"""The manual's links lead somewhere, its commands exist, and those that need nothing else are run."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from benchmarks import publishing
from moorage.cli import main
from moorage.v1 import cluster_pb2, placement_pb2, planning_pb2
from moorage_server.placement.clusters import Clusters
from moorage_server.rpc.handlers import method_name
from moorage_server.rpc.worker import services
from moorage_store import open_store
from tests.support.processes import Process, free_port
from tests.support.programs import program

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
MOORAGE = [sys.executable, "-m", "moorage"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(page, program="moorage"):
    """The arguments of each use of a program in a page's shell blocks."""
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    used = (re.split(r" [|>&]", line)[0] for line in lines if line.startswith(f"{program} "))
    return [shlex.split(line, comments=True)[1:] for line in used]


def run(command, **environment):
    settings = {**os.environ, "COLUMNS": "120", **environment}
    return subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor and path.is_file() else []
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not path.exists() or (anchor and anchor not in slugs):
            broken.append((target, anchor))
    assert broken == []


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES if f"docs/{page}" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_every_command_option_and_make_target_exists():
    context, unknown = click.Context(main), []
    for page in PAGES:
        for name, *arguments in commands(page):
            command = main.get_command(context, name)
            options = {flag for each in command.get_params(context) for flag in (*each.opts, *each.secondary_opts)}
            unknown += [
                (page, each) for each in arguments if re.match(r"--?\w", each) and each.split("=")[0] not in options
            ]
        unknown += [(page, each) for each in commands(page, "make") if run(["make", "-n", *each]).returncode]
    assert unknown == []


OFFLINE = sorted(
    {tuple(each) for page in PAGES for each in commands(page) if "--cluster-file examples/" in " ".join(each)}
)


@pytest.mark.parametrize("arguments", OFFLINE, ids=" ".join)
def test_commands_on_the_example_files_answer(arguments, tmp_path):
    result = run([*MOORAGE, *(str(tmp_path / each) if each.endswith(".html") else each for each in arguments)])
    assert result.returncode in (0, 1), result.stderr
    assert "Traceback" not in result.stderr


def test_the_readme_shows_what_why_prints():
    why = next(each for each in commands("README.md") if each[0] == "why")
    shown = re.search(r"^```\n(ml/finetune.*?)```", PAGES["README.md"].read_text(), re.DOTALL | re.MULTILINE)[1]
    assert run([*MOORAGE, *why]).stdout.startswith(shown)


def test_the_readme_reserves_gpus(tmp_path):
    port = free_port()
    address = f"127.0.0.1:{port}"
    serve, *steps = (each for each in commands("README.md") if each[0] != "why")
    with Process(*MOORAGE, *serve, port=port, env={"MOORAGE_LISTEN": address}, cwd=tmp_path):
        results = [run([*MOORAGE, *step], MOORAGE_SERVER=address) for step in steps]
        (code,) = blocks("README.md", "python")
        results.append(run([sys.executable, "-c", code.replace("Client()", f"Client({address!r})")]))
    assert [each.stderr for each in results if each.returncode] == []
    assert "gpu-" in results[1].stdout
    assert len(results[-1].stdout.splitlines()) > 1


def test_the_api_page_gives_every_call_its_role():
    rows = re.findall(
        r"^\| \w* ?\| (`.*?`) \| .* \| (read|reserve|admin) \|$", PAGES["api.md"].read_text(), re.MULTILINE
    )
    documented = {call: role for calls, role in rows for call in re.findall(r"`(\w+)`", calls)}
    served = services(Clusters(open_store("memory")))
    assert documented == {
        method.name: getattr(servicer, method_name(method)).role.name.lower()
        for service, servicer in served.items()
        for method in service.methods
    }


def test_every_name_in_the_table_of_go_packages_is_in_the_api():
    pool = cluster_pb2.DESCRIPTOR.pool
    calls = {
        m.name
        for file in (cluster_pb2, placement_pb2, planning_pb2)
        for s in file.DESCRIPTOR.services_by_name.values()
        for m in s.methods
    }
    cells = re.findall(r"^\| `.*? \| (.*) \|$", PAGES["go-packages.md"].read_text(), re.MULTILINE)
    names = {name for cell in cells for name in re.findall(r"`([A-Z]\w+(?:\.\w+)?)`", cell)} - calls
    assert len(names) > 20
    for message, _, field in (name.partition(".") for name in sorted(names) if not name.isupper()):
        assert field in pool.FindMessageTypeByName(f"moorage.v1.{message}").fields_by_name, (message, field)


def test_the_performance_page_shows_the_stored_results():
    page, results = PAGES["performance.md"].read_text(), json.loads((ROOT / "benchmarks/results.json").read_text())
    assert results.keys() == publishing.TABLES.keys()
    assert publishing.with_tables(page, results) == page


def test_the_protos_are_clean_and_the_stubs_are_current(tmp_path):
    assert run([program("buf"), "lint", "protos"]).returncode == 0
    assert run([sys.executable, "protos/generate.py", tmp_path]).returncode == 0
    made = {path.name: path.read_text() for path in (tmp_path / "moorage/v1").iterdir()}
    kept = (ROOT / "clients/python/moorage/v1").glob("*_pb2*")
    assert {path.name: path.read_text() for path in kept} == made
