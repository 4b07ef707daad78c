"""`moorage top`: single frames, and live on a pseudo-terminal."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack, contextmanager

import pytest
from rich.cells import cell_len
from rich.console import Console

import moorage
from moorage_cli.output.top import TopRenderer, TopSnapshot
from tests.cli.report.clusters import HOSTILE, MARKUP, RACK, load_every_gpu_state, load_hostile_text
from tests.support.objects import a_node, a_pod
from tests.support.processes import free_port, wait_until
from tests.support.workers import running_worker


def rows(output):
    return [" ".join(re.sub("[█░]", "", line).split()) for line in output.splitlines()]


def test_one_frame_shows_nodes_gpus_and_holds(client, run):
    load_every_gpu_state(client)
    *lines, hold = rows(run("top").stdout)
    assert lines[0].endswith(": 5 nodes, 9 GPUs (58% used), 1 hold, 2 pending, revision 2")
    assert lines[1:] == [
        "■ 4 taken ◐ 1 shared ▥ 1 split □ 2 free ✕ 1 unusable",
        "",
        "NODE CPU MEMORY GPU USE GPUS",
        "plain 0% 0%",
        "plugin 12% 3% 67% ■■□",
        "shared 25% 6% 75% ◐",
        "split 75% 3% 50% ▥",
        "whole 38% 53% 50% ■■□✕",
        "",
        "HELD POD PHASE LEFT OWNER NODE",
    ]
    assert re.fullmatch(r"default/held leased (10m|\dm\w*) queue whole", hold)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("--sort cpu", "split whole shared plugin plain default/held"),
        ("--sort memory --owner nobody", "whole shared plugin split plain"),
        ("--sort gpu -n ml", "shared plugin split whole plain"),
        ("--sort free --owner queue -n default", "plugin whole plain shared split default/held"),
        (f"-l {RACK}=rack-10", "split"),
        ("--node whole,plain", "plain whole default/held"),
        ("--gpu-kind link.example.com --sort free", "pool plain plugin shared split whole default/held"),
    ],
)
def test_sorting_and_filters(client, run, options, shown):
    load_every_gpu_state(client)
    firsts = [line.split()[0] for line in rows(run("top", *options.split()).stdout)[4:] if line]
    assert [first for first in firsts if first != "HELD"] == shown.split()


def test_a_displaced_hold_comes_first_and_says_why(client, run):
    client.apply([a_node("a"), a_node("b")])
    client.confirm(client.reserve([a_pod("kept")], nodes="a").reservation_id)
    client.reserve([a_pod("lost", cpu="8")], nodes="b")
    client.apply([a_pod("intruder", cpu="8", nodeName="b")])
    lost, kept = rows(run("top").stdout)[-2:]
    assert lost.startswith("default/lost displaced")
    assert lost.endswith(next(hold.displaced for hold in client.snapshot().holds if hold.displaced))
    assert kept == "default/kept confirmed a"


def view_of(client, change=lambda state: None):
    state = client.snapshot(sections=("nodes", "holds", "devices"))
    change(state)
    return TopSnapshot("test", state, {"gpu.example.com", "nvidia.com/gpu"}, None, None)


def drawn(view, width, height, *keys, error="", encoding="utf-8"):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=width, height=height)
    renderer = TopRenderer(console, "name")
    for key in keys:
        renderer.render_window(view, error)
        renderer.handle_key(key)
    for line in renderer.render_window(view, error):
        console.print(line, no_wrap=True, overflow="crop")
    console.file.seek(0)
    return console.file.read().splitlines()


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (30, 8), (5, 2)])
def test_a_frame_fits_its_window_and_scrolls_to_the_last_node(client, width, height):
    client.apply([a_node(f"{'long-' * 9}{index}", resources={"nvidia.com/gpu": "40"}) for index in range(70)])
    client.reserve([a_pod(f"p{index}") for index in range(30)], owner="漢字" * 40)
    lines = drawn(view_of(client), width, height, "end", "down")
    assert len(lines) == height
    assert max(map(cell_len, lines)) == width
    assert any("-69 " in line for line in lines) == (height > 2)
    assert any("□ 40" in line for line in lines) == (width >= 80)


def test_hostile_text_stays_text(client, run):
    def poison(state):
        state.nodes[0].taints.append(HOSTILE)
        state.nodes[0].name = state.holds[0].displaced = state.reservations[0].owner = HOSTILE
        state.pools[0].name = state.pools[0].problem = HOSTILE

    load_hostile_text(client)
    assert MARKUP in run("top").stdout
    lines = drawn(view_of(client, poison), 2000, 20, error=HOSTILE, encoding="ascii")
    assert all(line.isprintable() for line in lines)
    assert "".join(lines).count(MARKUP + r"\x1b]0;title\x07\x9b2J\u202eevil\u2028\nforged") == 7


class Terminal:
    def __init__(self, controller, device, process):
        self.controller, self.device, self.process = controller, device, process

    def shows(self, text):
        """Waits for it among what is written from now on."""
        seen = bytearray()

        def written():
            while select.select([self.controller], [], [], 0)[0]:
                seen.extend(os.read(self.controller, 65536))
            return text.encode() in seen

        wait_until(written, repr(text))

    def ends_with(self, code):
        self.shows("\x1b[?1049l")
        assert self.process.wait(30) == code
        assert termios.tcgetattr(self.device)[3] & termios.ECHO


@contextmanager
def live(*options, stdin=None):
    controller, device = pty.openpty()
    termios.tcsetwinsize(device, (12, 100))
    command, environment = [sys.executable, "-m", "moorage", "top", *options], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdin=stdin or device, stdout=device, stderr=device, env=environment) as process:
        try:
            yield Terminal(controller, device, process)
        finally:
            process.kill()
            os.close(controller)
            os.close(device)


@pytest.mark.usefixtures("client")
@pytest.mark.slow
def test_it_follows_commits_keys_and_the_window_and_outlives_its_server():
    address = f"127.0.0.1:{free_port()}"

    @contextmanager
    def serving(*nodes):
        with running_worker(listen=address), moorage.Client(address) as client:
            client.apply(list(map(a_node, nodes)))
            yield client

    with ExitStack() as first:
        client = first.enter_context(serving("first"))
        with live("--server", address, "--cluster", "default") as terminal:
            terminal.shows("first")
            client.apply([a_node(f"more-{index}") for index in range(20)])
            terminal.shows("rows 1-7 of 21")
            os.write(terminal.controller, b"s\x1b[Bj")
            terminal.shows("rows 3-9 of 21 by cpu")
            termios.tcsetwinsize(terminal.device, (40, 100))
            terminal.shows("rows 1-21 of 21")
            client.apply([a_pod("waits", namespace="physics")])
            terminal.shows("1 pending")
            os.write(terminal.controller, b"g")
            terminal.shows("physics")
            os.write(terminal.controller, b"gggg")
            terminal.shows("rows 1-21 of 21")
            first.close()
            terminal.shows("Stale, trying again")
            with serving("reborn"):
                terminal.shows("reborn")
            os.write(terminal.controller, b"q")
            terminal.ends_with(0)


@pytest.mark.usefixtures("client")
@pytest.mark.slow
def test_a_dump_on_standard_input_leaves_the_keys_working_and_a_kill_restores_the_terminal(pytestconfig):
    with (
        (pytestconfig.rootpath / "examples/cluster.yaml").open() as dump,
        live("--cluster-file", "-", stdin=dump) as top,
    ):
        top.shows("mig-b2")
        os.write(top.controller, b"s")
        top.shows("by cpu")
        top.process.send_signal(signal.SIGTERM)
        top.ends_with(130)
