"""Reads a kubeconfig or a pod's service account into what an HTTP client needs.

The official `kubernetes` package does the reading, so that exec plugins and merged files work as they do for kubectl.
"""

from __future__ import annotations

import os
import ssl
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import kubernetes

from moorage import InvalidArgument

_official: Any = kubernetes

_REREAD_SECONDS = 60.0
"""How often a token file or certificate is read again, as in client-go."""
_RERUN_PLUGIN_SECONDS = 300.0


@dataclass(frozen=True)
class Credentials:
    host: str
    headers: tuple[tuple[str, str], ...]
    tls: ssl.SSLContext
    tls_server_name: str | None
    proxy: str | None
    stale_at: float
    """When to load them again, on the monotonic clock."""


def load_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    """Looks where kubectl does: the named file, $KUBECONFIG, ~/.kube/config, then the pod's service account."""
    named = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    paths = named or os.path.expanduser("~/.kube/config")
    exists = any(map(os.path.exists, paths.split(os.pathsep)))
    if not exists and (named or context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise InvalidArgument(f"there is no kubeconfig at {paths}; name one with --kubeconfig")
    settings, user = _official.client.Configuration(), {}
    # Without this, a context that names no server would mean the client's own default address.
    settings.host = ""
    try:
        if exists:
            user = _load_kubeconfig(paths, context, settings)
        else:
            _official.config.load_incluster_config(settings)
        credentials = _credentials(settings, user)
    except _official.config.ConfigException as error:
        raise InvalidArgument(f"{paths if exists else 'the service account'}: {error}") from error
    except Exception as error:
        # The parser's own message is left out, because it may quote the file, which holds secrets.
        raise InvalidArgument(f"{paths}: cannot be read as a kubeconfig ({type(error).__name__})") from None
    if not credentials.host:
        raise InvalidArgument(f"{paths}: the context's cluster has no server; choose another with --context")
    return credentials


def _load_kubeconfig(paths: str, context: str | None, settings: Any) -> dict[str, Any]:
    """Fills in `settings`, and returns the entry of the context's user."""
    _official.config.load_kube_config(paths, context, settings, persist_config=False)
    merged = _official.config.kube_config.KubeConfigMerger(paths).config
    name = merged["contexts"].get_with_name(context or merged["current-context"])["context"].safe_get("user")
    entry = merged["users"].get_with_name(name, safe=True) if name and "users" in merged else None
    return dict(entry.safe_get("user") or {}) if entry else {}


def _credentials(settings: Any, user: dict[str, Any]) -> Credentials:
    # A token file often ends in a line break.
    headers = [(each["key"], each["value"].strip()) for each in settings.auth_settings().values()]
    files = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
    contents = tuple(Path(file).read_bytes() for file in files if file)
    direct = not settings.proxy or _official.client.rest.should_bypass_proxies(settings.host, settings.no_proxy or "")
    runs_plugin = "exec" in user or "auth-provider" in user
    return Credentials(
        settings.host,
        (*headers, *_impersonation_headers(user)),
        _tls_context(*files, settings.verify_ssl, contents),
        settings.tls_server_name,
        None if direct else settings.proxy,
        time.monotonic() + (_RERUN_PLUGIN_SECONDS if runs_plugin else _REREAD_SECONDS),
    )


def _impersonation_headers(user: dict[str, Any]) -> list[tuple[str, str]]:
    """The official package ignores these fields, and would act with the rights of the user who impersonates."""
    headers = [("Impersonate-User", user.get("as")), ("Impersonate-Uid", user.get("as-uid"))]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups") or ()]
    for key, values in (user.get("as-user-extra") or {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return [(name, str(value)) for name, value in headers if value]


@lru_cache(maxsize=1)
def _tls_context(
    authority: str | None, certificate: str | None, key: str | None, verify: bool, _contents: tuple[bytes, ...]
) -> ssl.SSLContext:
    """Cached until the files' contents change, because connections are reused only with the same context."""
    context = ssl.create_default_context(cafile=authority)
    # Python 3.13 turns this on, and many clusters' own authorities lack the extensions that it requires.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(certificate, key)
    return context
