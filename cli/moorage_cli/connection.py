"""Adds the connection options to a command, and passes it a connected `client`.

Usually the client talks to the server named by --server. Commands that change nothing can also run without a server:
with --cluster-file or --live, an in-memory worker (a Moorage server) starts inside this process, and is loaded with
a dump of a cluster or with a one-time copy of a live one.
"""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import math
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from moorage import AsyncClient, Client, DeadlineExceeded, InvalidArgument, MoorageError, Tls, Unavailable
from moorage._connection import DEFAULT_ADDRESS, check_health
from moorage._manifests import ManifestText, decode
from moorage.v1.common_pb2 import Skipped
from moorage_cli.manifest_files import domain_templates
from moorage_cli.options import DURATION, NAME, TEXT, Command, Decorator, combine_options, files_option
from moorage_cli.output.decisions import show_skipped, show_unreadable
from moorage_cli.output.screen import WARNING, Screen, progress_bar

_TOKEN_VARIABLE = "MOORAGE_TOKEN"
# A Unix socket's whole path may take only about a hundred bytes.
_MAX_TEMP_PATH_BYTES = 60
# What gRPC puts before the cause of a failed connection. It is cut only to shorten the message.
# An example is "failed to connect to all addresses; last error: UNKNOWN: ipv4:127.0.0.1:50051: ".
_GRPC_PREAMBLE = re.compile(r".*last error: (?:[A-Z_]+: )?(?:\S+: )?(?:connect failed: addr: \S+ error: )?")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class _ConnectionOptions:
    """The values of the connection options, under the names by which click passes them."""

    server: str
    cluster: str
    timeout: float
    token_file: Path | None
    tls: bool
    tls_ca: Path | None
    tls_client_cert: Path | None
    tls_client_key: Path | None
    tls_server_name: str
    cluster_file: list[ManifestText] = field(default_factory=list)
    enforce_live_queues: bool = False
    """Named apart from the --enforce-queues of `moorage sync`, which that command must get itself."""


def _option_with_envvar(*names: str, **settings: Any) -> Decorator:
    """An option that can also be set in the environment: --tls-ca as $MOORAGE_TLS_CA."""
    variable = "MOORAGE_" + names[-1].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, show_envvar=True, **settings)


_server_options = combine_options(
    _option_with_envvar(
        "-s",
        "--server",
        type=TEXT,
        default=DEFAULT_ADDRESS,
        show_default=True,
        metavar="ADDRESS",
        help="HOST:PORT or unix:/path; several with commas.",
    ),
    _option_with_envvar(
        "--cluster", type=TEXT, default="default", show_default=True, metavar="NAME", help="Which cluster."
    ),
    _option_with_envvar("--timeout", type=DURATION, default="60s", show_default=True, help="How long a call may take."),
    _option_with_envvar(
        "--token-file", type=_FILE, help=f"A file with the bearer token. Without it: ${_TOKEN_VARIABLE}."
    ),
    _option_with_envvar("--tls", is_flag=True, help="Use TLS. Each --tls-* option implies it."),
    _option_with_envvar(
        "--tls-ca", type=_FILE, help="The certificate authorities to trust, instead of the public ones."
    ),
    _option_with_envvar("--tls-client-cert", type=_FILE, help="The certificate for mutual TLS."),
    _option_with_envvar("--tls-client-key", type=_FILE, help="The key of that certificate."),
    _option_with_envvar(
        "--tls-server-name", type=TEXT, default="", metavar="NAME", help="The name in the server's certificate."
    ),
)


kubernetes_options = combine_options(
    click.option(
        "--kubeconfig", type=_FILE, help="Without it: $KUBECONFIG, ~/.kube/config, or the pod's service account."
    ),
    click.option("--context", type=NAME, help="The kubeconfig's context. Without it: the current one."),
)


def with_client(command: Command) -> Command:
    """Adds the connection options, and passes `client`. Put it directly above the function."""
    return _server_options(_passing_client(command))


def with_async_client(command: Callable[..., Awaitable[None]]) -> Command:
    """Like `with_client`, for a coroutine. It passes an AsyncClient."""

    async def run_connected(options: _ConnectionOptions, arguments: dict[str, Any]) -> None:
        async with AsyncClient(options.server, **_client_settings(options)) as client:
            await command(client=client, **arguments)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        asyncio.run(run_connected(_take_options(arguments), arguments))

    return _server_options(run)


def require_kubernetes_extra() -> None:
    """`moorage_kube` needs packages that are an optional extra, so call this before importing it."""
    if not importlib.util.find_spec("kubernetes"):
        advice = "install it with: pip install 'moorage[kubernetes]'"
        raise InvalidArgument(f"a live cluster needs the Kubernetes client; {advice}")


def with_client_or_dump(command: Command) -> Command:
    """Like `with_client`, and also adds --cluster-file and --live. It is for commands that change nothing."""
    dump = files_option("--cluster-file", help="Use no server, but this dump of a cluster")
    live = click.option(
        "--live", is_flag=True, help="Use no server, but list a live cluster once. --kubeconfig and --context imply it."
    )
    queues = _option_with_envvar(
        "enforce_live_queues",
        "--enforce-queues",
        is_flag=True,
        help="With --live: check the quota of Kueue's queues, as a dump always does.",
    )
    return combine_options(dump, live, queues, kubernetes_options, _server_options)(_passing_client(command))


def is_without_server() -> bool:
    """Whether the running command's client talks to a private copy of the cluster, from --cluster-file or --live."""
    parameters = click.get_current_context().params
    return any(parameters[name] for name in ("cluster_file", "live", "kubeconfig", "context"))


def _passing_client(command: Command) -> Command:
    """Wraps a command so that it gets a `client` in place of the connection options."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = _take_options(arguments)
        live = {name: arguments.pop(name) for name in ("live", "kubeconfig", "context")} if "live" in arguments else {}
        if arguments.get("hold") or arguments.get("evict"):
            # These change what the server has, and --kubeconfig and --context then say where to evict.
            if live.pop("live") or options.cluster_file:
                raise click.UsageError(
                    "--hold and --evict need a server, so leave out --cluster-file and --live."
                    " Start one with `moorage serve`, and mirror your cluster into it with `moorage sync`."
                )
            connection = _remote_client(options)
        elif any(live.values()):
            connection = _live_client(options, live["kubeconfig"], live["context"])
        elif options.cluster_file:
            connection = _dump_client(options)
        else:
            connection = _remote_client(options)
        with connection as client:
            command(client=client, **arguments)

    return run


def _take_options(arguments: dict[str, Any]) -> _ConnectionOptions:
    """Removes the connection options from a command's arguments."""
    names = [option.name for option in fields(_ConnectionOptions) if option.name in arguments]
    return _ConnectionOptions(**{name: arguments.pop(name) for name in names})


def _client_settings(options: _ConnectionOptions) -> dict[str, Any]:
    tls = Tls(
        ca=options.tls_ca, cert=options.tls_client_cert, key=options.tls_client_key, server_name=options.tls_server_name
    )
    tls_if_used = tls if options.tls or tls != Tls() else None
    return {"cluster": options.cluster, "timeout": options.timeout, "token": _read_token(options), "tls": tls_if_used}


@contextmanager
def _remote_client(options: _ConnectionOptions) -> Iterator[Client]:
    if click.get_current_context().get_parameter_source("enforce_live_queues") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--enforce-queues is for --live. For a server, give it to `moorage sync`.")
    settings = _client_settings(options)
    with Client(options.server, **settings) as client:
        try:
            yield client
        except (Unavailable, DeadlineExceeded) as error:
            _add_advice(error, options, settings["tls"])
            raise


def _add_advice(error: MoorageError, options: _ConnectionOptions, tls: Tls | None) -> None:
    """Rewrites the message of a call that got no answer, so that it names the server and says what to try."""
    if isinstance(error, DeadlineExceeded):
        error.args = (f"{options.server} did not answer within {options.timeout:g} s; try a longer --timeout",)
    else:
        _reword_unavailable(error, options.server, tls)
    if error.request_id:
        error.add_note(f"If it did reserve, repeating it with --request-id {error.request_id} gives that answer.")


def _reword_unavailable(error: MoorageError, address: str, tls: Tls | None) -> None:
    serving = check_health(address, tls)
    if serving is None:
        error.args = (f"cannot reach {address}: {_GRPC_PREAMBLE.sub('', str(error))}",)
        error.add_note("Check --server and the TLS options, or start a worker with `moorage serve`.")
        if any(param.name == "cluster_file" for param in click.get_current_context().command.params):
            error.add_note("To ask about a dump, with no server, give --cluster-file. For a live cluster: --live.")
    elif serving:
        error.args = (f"{address} is unavailable: {error}",)
    else:
        error.args = (f"{address} is not serving: its store is down, or it is stopping",)


def _read_token(options: _ConnectionOptions) -> str:
    if options.token_file is None:
        return os.environ.get(_TOKEN_VARIABLE, "").strip()
    if token := decode(options.token_file.read_bytes(), str(options.token_file)).strip():
        return token
    raise InvalidArgument(f"{options.token_file}: holds no token")


@contextmanager
def _dump_client(options: _ConnectionOptions) -> Iterator[Client]:
    """A client of an in-process worker that holds the objects in --cluster-file."""
    if click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Give --server or --cluster-file, not both.")
    with _in_process_client(options.cluster, options.timeout) as (client, _):
        with progress_bar("Loading the cluster") as progress:
            loaded = client.using(timeout=math.inf).apply(
                options.cluster_file, progress=progress, fence_unreadable=True
            )
        skipped = _use_compute_domains(client, options.cluster_file, loaded.skipped)
        parameters = click.get_current_context().params
        if subject := parameters.get("subject"):
            # `why` reads the workload that it is asked about from the dump itself.
            skipped = [each for each in skipped if not subject.uses(each.object)]
        show_skipped(skipped, in_full=bool(parameters.get("as_json")))
        show_unreadable(client.describe())
        # A failed `kubectl get > dump` leaves an empty file, which must not look like a cluster with no problems.
        if not loaded.written:
            raise InvalidArgument(
                f"{options.cluster_file[0].name}: there is no node, pod or other object that placement reads"
            )
        yield client


def _use_compute_domains(client: Client, files: list[ManifestText], skipped: Sequence[Skipped]) -> Sequence[Skipped]:
    """Applies the claim templates that a dump's ComputeDomains stand for. Returns the objects that are still unused."""
    domains = [each for each in skipped if each.object.kind == "ComputeDomain"]
    if not domains or not (templates := domain_templates(files)):
        return skipped
    client.apply(list(templates.values()))
    used = [each for each in domains if (each.object.namespace, each.object.name) in templates]
    return [each for each in skipped if each not in used]


@contextmanager
def _live_client(options: _ConnectionOptions, kubeconfig: Path | None, context: str | None) -> Iterator[Client]:
    """A client of an in-process worker that holds a copy of a live cluster, listed once from its API server."""
    require_kubernetes_extra()
    from moorage_kube.api.client import Kubernetes
    from moorage_kube.mirror.load import RejectedObject, copy_cluster

    if (
        options.cluster_file
        or click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE
    ):
        raise click.UsageError("Give only one of --server, --cluster-file and --live.")
    kube = Kubernetes(kubeconfig, context)

    async def copy_to(address: str) -> list[RejectedObject]:
        async with kube, AsyncClient([address], cluster=options.cluster, timeout=options.timeout) as client:
            return await copy_cluster(kube, client, options.enforce_live_queues)

    with _in_process_client(options.cluster, options.timeout) as (client, address):
        for omitted in asyncio.run(copy_to(address)):
            # A critical object uses resources or forbids placements, so without it a pod may wrongly seem to fit.
            caution = ", so the answer may be too hopeful" if omitted.critical else ""
            Screen(stderr=True).line((f"Left out{caution}: {omitted.reason}", WARNING))
        show_unreadable(client.describe())
        if not options.enforce_live_queues and next(
            client.list_objects("LocalQueue.kueue.x-k8s.io", page_size=1), None
        ):
            note = "The cluster has queues, and their quota is not checked. To check it, give --enforce-queues."
            Screen(stderr=True).line((note, WARNING))
        yield client


@contextmanager
def _in_process_client(cluster: str, timeout: float) -> Iterator[tuple[Client, str]]:
    """A client of an empty worker in this process, and its address: a socket that only this user can reach."""
    from moorage_server.worker.garbage_collection import collecting_rarely
    from moorage_server.worker.server import Worker, WorkerOptions

    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES else "/tmp"
    with (
        collecting_rarely(),
        tempfile.TemporaryDirectory(prefix="moorage-", dir=parent) as folder,
        Worker(WorkerOptions(store="memory", listen=f"unix:{folder}/socket")) as worker,
        Client([worker.address], cluster=cluster, timeout=timeout) as client,
    ):
        yield client, worker.address
