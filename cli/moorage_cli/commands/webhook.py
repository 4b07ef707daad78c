"""`moorage webhook`, which makes other schedulers' choices go through Moorage. It is implemented in `moorage_kube`."""

from __future__ import annotations

from pathlib import Path

import click

from moorage import AsyncClient
from moorage_cli.commands.live import metrics_option, run_as_service
from moorage_cli.connection import kubernetes_options, require_kubernetes_extra, with_async_client
from moorage_cli.options import LISTEN_ADDRESS

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--listen",
    type=LISTEN_ADDRESS,
    default="127.0.0.1:8443",
    show_default=True,
    metavar="HOST:PORT",
    help="Serve /admit here.",
)
@click.option("--tls-cert", type=_FILE, required=True, help="The webhook's certificate chain. It may be replaced.")
@click.option("--tls-key", type=_FILE, required=True, help="The key of that certificate.")
@click.option("--tls-client-ca", type=_FILE, help="Require a client certificate from one of these authorities.")
@click.option("--audit", is_flag=True, help="Only report what would be swapped or denied, and reserve nothing.")
@kubernetes_options
@metrics_option
@with_async_client
async def webhook(
    client: AsyncClient,
    listen: tuple[str, int],
    tls_cert: Path,
    tls_key: Path,
    tls_client_ca: Path | None,
    audit: bool,
    kubeconfig: Path | None,
    context: str | None,
    metrics_listen: tuple[str, int] | None,
) -> None:
    """Reserve what other schedulers give out, as an admission webhook, until SIGTERM or Ctrl-C.

    It needs `moorage sync`. Several copies may run.
    """
    require_kubernetes_extra()
    from moorage_kube.api.client import Kubernetes
    from moorage_kube.webhook.server import Webhook
    from moorage_kube.webhook.tls import TlsFiles

    async with Kubernetes(kubeconfig, context) as kube:
        server = Webhook(kube, client, listen, TlsFiles(tls_cert, tls_key, tls_client_ca), audit)
        await run_as_service(server.run, lambda: server.problem, metrics_listen)
