"""Installs the real programs that tests run, from conda-forge into .tools/."""

import asyncio
import fcntl
import hashlib
import os
import shutil

from tests.support.paths import ROOT

TOOLS = ROOT / ".tools"

_KUBERNETES = "kubernetes-server 1.34.*"
# Firefox's package leaves these libraries to the system, and a server lacks them.
_FIREFOX = "firefox >=140; geckodriver; gtk3; alsa-lib; xorg-libx11"
# Newer releases write stubs that refuse to load with any older protobuf or grpcio, which clients may be tied to.
_OLD_GRPC = "libgrpc 1.62.*"
PACKAGES = {
    "redis-server": "redis-server 8.*",
    "valkey-server": "valkey-server 9.*",
    "grpcurl": "grpcurl 1.*",
    "buf": "buf 1.*",
    "protoc": _OLD_GRPC,
    "grpc_python_plugin": _OLD_GRPC,
    "nginx": "nginx 1.*",
    "etcd": "etcd 3.*",
    "kube-apiserver": _KUBERNETES,
    "kube-scheduler": _KUBERNETES,
    "kube-controller-manager": _KUBERNETES,
    "kubectl": "kubernetes-client 1.34.*",
    "firefox": _FIREFOX,
    "geckodriver": _FIREFOX,
    "go": "go-nocgo 1.*",
}


def program(name):
    """The path of a program, installed on first use. $MOORAGE_TOOLS may name a folder that already has them."""
    package = PACKAGES[name]
    if folder := os.environ.get("MOORAGE_TOOLS"):
        folders = [folder]
    else:
        prefix = _installed(package)
        folders = [prefix / "bin", prefix / "sbin"]
    path = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if path is None:
        raise FileNotFoundError(f"{name} is not in {folders[0]}")
    return os.path.abspath(path)


def system_program(name):
    """The path of a program that conda-forge lacks. $MOORAGE_TOOLS may have it too."""
    folders = [os.environ.get("MOORAGE_TOOLS"), os.environ.get("PATH")]
    if path := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return path
    raise FileNotFoundError(f"{name} is not on the PATH; on Debian, run: apt-get install chromium chromium-driver")


def _installed(package):
    # Installed files hold their own path, so a new pin or a moved checkout needs a new folder.
    digest = hashlib.sha256(f"{package} {TOOLS}".encode()).hexdigest()[:8]
    prefix = TOOLS / f"{package.split()[0]}-{digest}"
    complete = prefix / ".complete"
    TOOLS.mkdir(exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(package, prefix))
            complete.touch()
    return prefix


async def _install(package, prefix):
    import rattler

    specs = package.split("; ")
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, execute_link_scripts=False, show_progress=False)
