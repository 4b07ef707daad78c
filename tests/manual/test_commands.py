"""The manual's commands exist, and those that need only the example files print what it shows."""

import os
import re
import shlex
import shutil
import sys

import click
import pytest
from click.testing import CliRunner

from moorage_cli import main
from tests.manual.pages import MOORAGE, PAGES, blocks, commands, run, samples, shows
from tests.support.paths import ROOT
from tests.support.processes import Process, free_port

CONTEXT = click.Context(main)
OFFLINE = sorted(
    {tuple(each) for page in PAGES for each in commands(page) if "--cluster-file examples/" in " ".join(each)}
)


@pytest.fixture
def folder(tmp_path):
    """A working folder with the examples, and with the files that pages describe without showing them."""
    shutil.copytree(ROOT / "tests/manual/inputs", tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.fixture
def server(folder):
    port = free_port()
    address = f"127.0.0.1:{port}"
    with Process(*MOORAGE, "serve", "--store=sqlite:///moorage.db", f"--listen={address}", port=port, cwd=folder):
        yield address


@pytest.mark.parametrize("page", PAGES)
def test_commands_options_and_make_targets_exist(page):
    unknown = [f"make {shlex.join(each)}" for each in commands(page, "make") if run(["make", "-n", *each]).returncode]
    for arguments in commands(page):
        command = main if arguments[0].startswith("-") else main.get_command(CONTEXT, arguments[0])
        assert command is not None, f"moorage {arguments[0]}"
        options = {flag for each in command.get_params(CONTEXT) for flag in (*each.opts, *each.secondary_opts)}
        unknown += [each for each in arguments if re.match(r"--?\w", each) and each.split("=")[0] not in options]
    assert unknown == []


def test_the_reference_shows_output_for_every_command():
    shown = {command.split()[1] for command, output in samples("docs/reference/cli.md") if output.strip(".\n")}
    assert shown == set(main.list_commands(CONTEXT))


@pytest.mark.parametrize("arguments", OFFLINE, ids=" ".join)
def test_offline_commands_print_what_the_manual_shows(arguments, folder, monkeypatch):
    monkeypatch.chdir(folder)
    settings = {name: None for name in os.environ if name.startswith("MOORAGE_")} | {"COLUMNS": "120"}
    result = CliRunner().invoke(main, arguments, env=settings, prog_name="moorage", catch_exceptions=False)
    typed = ["moorage", *arguments]
    shown = [
        (page, output)
        for page in PAGES
        for command, output in samples(page)
        if shlex.split(command, comments=True) == typed
    ]
    shows_an_error = any(output.startswith("Error:") for _, output in shown)
    assert result.exit_code in ((2,) if shows_an_error else (0, 1)), result.output
    assert "Traceback" not in result.output
    for page, output in shown:
        assert shows(output, result.output), f"{page} shows:\n{output}\nThe command prints:\n{result.output}"


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("a\nb\nc\n", True),
        ("a\n...\n", True),
        ("...\nb\n...\n", True),
        ("a\nb\n", False),
        ("b\nc\n", False),
        ("a\nc\n", False),
        ("c\n...\na\n", False),
        ("a\n.\nc\n", False),
        ("a\nb\nc\n...\n", False),
    ],
)
def test_a_sample_may_omit_only_the_lines_that_it_marks(shown, matches):
    assert shows(shown, "a\nb\nc\n") == matches


def test_the_readme_reserves_gpus(folder, server):
    steps = [each for each in commands("README.md") if each[0] not in ("serve", "why")]
    results = [run([*MOORAGE, *step], folder, MOORAGE_SERVER=server) for step in steps]
    (code,) = blocks("README.md", "python")
    results.append(run([sys.executable, "-c", code.replace("Client()", f"Client({server!r})")], folder))
    assert [each.stdout for each in results if each.returncode] == []
    assert "gpu-" in results[1].stdout
    assert [line.split()[1][:5] for line in results[-1].stdout.splitlines()] == ["gpu-a"] * 4


def test_the_reservation_tutorial_prints_what_it_shows(folder, server):
    reservation_id, time = r"\b[0-9a-f]{32}\b", r"\d{4}-\d\d-\d\d [\d:]{8} UTC \(in \w+\)"

    def stable(text):
        return re.sub(time, "TIME", re.sub(reservation_id, "ID", text))

    printed = ""
    for command, output in samples("docs/start/reserve-a-gpu.md"):
        typed = re.sub(reservation_id, lambda _, before=printed: re.search(reservation_id, before)[0], command)
        result = run([*MOORAGE, *shlex.split(typed)[1:]], folder, MOORAGE_SERVER=server)
        assert shows(stable(output), stable(result.stdout)), f"{command} prints:\n{result.stdout}"
        printed += result.stdout
    assert "Released" in printed
