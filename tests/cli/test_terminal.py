"""The command in a process of its own, on a real terminal or pipe."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from moorage_cli.output.screen import Screen
from tests.support.objects import a_pod, manifest

MOORAGE = [sys.executable, "-m", "moorage"]
HOSTILE = "[blink]:smile:\x1b]0;title\x07\x9b2J\u202e\nforged"
SHOWN = r"[blink]:smile:\x1b]0;title\x07\x9b2J\u202e\nforged"


def on_a_terminal(*words):
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([*MOORAGE, *words], stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        seen = b""
        with suppress(OSError), open(reader, "rb", buffering=0) as stream:
            while chunk := stream.read(65536):
                seen += chunk
    return seen.decode()


def test_a_long_load_shows_a_bar_only_on_a_terminal_where_text_stays_text(run, tmp_path):
    pods = [a_pod(f"p{index}", annotations={"note": "x" * 100_000}) for index in range(5)]
    (tmp_path / "big.json").write_text(json.dumps([*pods, manifest("v1", "Secret", HOSTILE)]))
    seen = on_a_terminal("apply", "-f", str(tmp_path / "big.json"))
    assert "Applying" in seen
    assert "[blink]:smile:" in seen
    assert not {"\x07", "\x9b", "\u202e"} & set(seen)
    piped = run("apply -f", tmp_path / "big.json").output
    assert "Applying" not in piped
    assert "\x1b" not in piped


def test_tables_lines_and_errors_escape_what_users_wrote(run, capsys):
    Screen().table([HOSTILE], [[(HOSTILE, "red")]])
    Screen().line(HOSTILE)
    assert capsys.readouterr().out.splitlines() == [SHOWN] * 3
    assert SHOWN in run("apply -f", HOSTILE, code=2).stderr


def test_an_ascii_terminal_gets_ascii_bars(run):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*MOORAGE, "why", "ml/finetune"], capture_output=True, env=environment, check=False)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"###...." in done.stdout


@pytest.fixture
def _interruptible():
    """A shell starts a background job with SIGINT ignored, and children would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_interruptible")
def test_an_interrupt_and_a_closed_pipe_end_quietly_and_not_as_a_refusal(run):
    for end, code in (("interrupt", 130), ("pipe", 141)):
        with subprocess.Popen([*MOORAGE, "watch"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watching:
            assert watching.stderr.readline().startswith(b"Watching after")
            if end == "interrupt":
                watching.send_signal(signal.SIGINT)
            else:
                watching.stdout.close()
                run("apply -f -", objects=a_pod("a"))
            assert (watching.wait(30), watching.stderr.read()) == (code, b"")
