"""Gives a command its `client`: for a server, or for a private worker that holds a dump or a live cluster's copy."""

from __future__ import annotations

import functools
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from moorage._client import Client
from moorage._connection import DEFAULT_ADDRESS, Tls
from moorage._errors import DeadlineExceeded, InvalidArgument, MoorageError, Unavailable
from moorage._manifests import Source
from moorage_cli.options import DURATION, NAME, TEXT, Command, Decorator, combined, files_option
from moorage_cli.output.screen import DOUBTFUL, FAINT, Screen, progress_bar
from moorage_cli.output.text import some_of

_TOKEN_VARIABLE = "MOORAGE_TOKEN"
# A Unix socket's whole path may take only about a hundred bytes.
_LONGEST_TEMPORARY_FOLDER = 60
_NOT_CONNECTED = re.compile(r"last error: (?:[A-Z_]+: )?(?:\S+: )?(?:connect failed: addr: \S+ error: )?(.+)")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class _Server:
    server: str
    cluster: str
    timeout: float
    token_file: Path | None
    tls: bool
    tls_ca: Path | None
    tls_client_cert: Path | None
    tls_client_key: Path | None
    tls_server_name: str
    cluster_file: list[Source] = field(default_factory=list)


def _option(*names: str, **settings: Any) -> Decorator:
    variable = "MOORAGE_" + names[-1].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, show_envvar=True, **settings)


_server_options = combined(
    _option(
        "-s",
        "--server",
        type=TEXT,
        default=DEFAULT_ADDRESS,
        show_default=True,
        metavar="ADDRESS",
        help="HOST:PORT or unix:/path; several with commas.",
    ),
    _option("--cluster", type=TEXT, default="default", show_default=True, metavar="NAME", help="Which cluster."),
    _option("--timeout", type=DURATION, default="60s", show_default=True, help="How long a call may take."),
    _option("--token-file", type=_FILE, help=f"Holds the bearer token. Without it: ${_TOKEN_VARIABLE}."),
    _option("--tls", is_flag=True, help="Use TLS. Each --tls-* option implies it."),
    _option("--tls-ca", type=_FILE, help="The authorities to trust, instead of the public ones."),
    _option("--tls-client-cert", type=_FILE, help="The certificate for mutual TLS."),
    _option("--tls-client-key", type=_FILE, help="Its key."),
    _option("--tls-server-name", type=TEXT, default="", metavar="NAME", help="The name in the server's certificate."),
)


kubernetes_options = combined(
    click.option(
        "--kubeconfig", type=_FILE, help="Without it: $KUBECONFIG, ~/.kube/config, or the pod's service account."
    ),
    click.option("--context", type=NAME, help="The kubeconfig's context. Without it: the current one."),
)


def with_client(command: Command) -> Command:
    """Adds the connection options, and passes `client`. Put it directly above the function."""
    return _server_options(_connected(command))


def with_client_or_dump(command: Command) -> Command:
    """The same with --cluster-file and --live, for commands that change nothing."""
    dump = files_option("--cluster-file", help="Use no server, but this dump of a cluster")
    live = click.option(
        "--live", is_flag=True, help="Use no server, but list a live cluster once. --kubeconfig and --context imply it."
    )
    return combined(dump, live, kubernetes_options, _server_options)(_connected(command))


def _connected(command: Command) -> Command:
    @functools.wraps(command)
    def run(**given: Any) -> None:
        live = {name: given.pop(name) for name in ("live", "kubeconfig", "context")} if "live" in given else {}
        server = _Server(**{each.name: given.pop(each.name) for each in fields(_Server) if each.name in given})
        source = _dump_client(server) if server.cluster_file else _remote_client(server)
        if any(live.values()):
            source = _live_client(server, live["kubeconfig"], live["context"])
        with source as client:
            command(client=client, **given)

    return run


@contextmanager
def _remote_client(server: _Server) -> Iterator[Client]:
    tls = Tls(
        ca=server.tls_ca, cert=server.tls_client_cert, key=server.tls_client_key, server_name=server.tls_server_name
    )
    secure = server.tls or tls != Tls()
    settings: dict[str, Any] = {"cluster": server.cluster, "timeout": server.timeout, "token": _token(server)}
    with Client(server.server, tls=tls if secure else None, **settings) as client:
        try:
            yield client
        except (Unavailable, DeadlineExceeded) as error:
            _advise(error, server)
            raise


def _advise(error: MoorageError, server: _Server) -> None:
    if isinstance(error, DeadlineExceeded):
        error.args = (f"{server.server} did not answer within {server.timeout:g} s; try a longer --timeout",)
    elif "unhealthy" in str(error):
        error.args = (f"{server.server} is not serving: its store is down, or it is stopping",)
    elif unconnected := _NOT_CONNECTED.search(str(error)):
        error.args = (f"cannot reach {server.server}: {unconnected[1]}",)
        error.add_note("Check --server and the TLS options, or start a worker with `moorage serve`.")
        if any(each.name == "cluster_file" for each in click.get_current_context().command.params):
            error.add_note("To ask about a dump, with no server, give --cluster-file. For a live cluster: --live.")
    else:
        error.args = (f"{server.server} is unavailable: {error}",)
    if error.request_id:
        error.add_note(f"If it did reserve, repeating it with --request-id {error.request_id} gives that answer.")


def _token(server: _Server) -> str:
    if server.token_file is None:
        return os.environ.get(_TOKEN_VARIABLE, "").strip()
    if token := server.token_file.read_text("utf-8-sig", errors="replace").strip():
        return token
    raise InvalidArgument(f"{server.token_file}: holds no token")


@contextmanager
def _dump_client(server: _Server) -> Iterator[Client]:
    if click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Give --server or --cluster-file, not both.")
    with private_client(server.cluster, server.timeout) as client:
        with progress_bar("Loading the cluster") as progress:
            loaded = client.using(timeout=math.inf).apply(server.cluster_file, progress=progress)
        # A kubectl that failed leaves an empty file, which must not pass for a cluster where all is well.
        if not loaded.written:
            raise InvalidArgument(
                f"{server.cluster_file[0].name}: there is no node, pod or other object that placement reads"
            )
        if kinds := Counter(each.object.kind for each in loaded.skipped):
            counts = some_of([f"{count:,} {kind}" for kind, count in kinds.most_common()])
            Screen(stderr=True).line((f"Skipped in the dump: {counts}", FAINT))
        yield client


@contextmanager
def _live_client(server: _Server, kubeconfig: Path | None, context: str | None) -> Iterator[Client]:
    from moorage_kube.api.client import Kubernetes
    from moorage_kube.mirror.load import copy_cluster

    if server.cluster_file or click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Give only one of --server, --cluster-file and --live.")
    kube = Kubernetes(kubeconfig, context)
    with private_client(server.cluster, server.timeout) as client:
        for refusal in copy_cluster(kube, client):
            caution = ", so the answer may be too hopeful" if refusal.critical else ""
            Screen(stderr=True).line((f"Left out{caution}: {refusal.reason}", DOUBTFUL))
        yield client


@contextmanager
def private_client(cluster: str, timeout: float) -> Iterator[Client]:
    """A client of an empty worker in this process, on a socket in a folder that only this user can enter."""
    from moorage_server.worker.server import Worker, WorkerOptions

    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="moorage-", dir=parent) as folder,
        Worker(WorkerOptions(store="memory", listen=f"unix:{folder}/socket")) as worker,
        Client([worker.address], cluster=cluster, timeout=timeout) as client,
    ):
        yield client
