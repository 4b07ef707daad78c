"""Write the Python stubs from the protos. From the checkout's root: `python -m protos.generate [FOLDER]`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import program

PROTOS = Path(__file__).resolve().parent


def generate(target: Path) -> None:
    sources = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    outputs = [f"--{kind}_out={target}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    grpc_plugin = f"--plugin=protoc-gen-grpc_python={program('grpc_python_plugin')}"
    # protoc looks for the mypy plugins on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command = [program("protoc"), "-I.", grpc_plugin, *outputs, *sources]
    subprocess.run(command, cwd=PROTOS, env={**os.environ, "PATH": path}, check=True)
    for source in sources:
        if "\nservice " not in (PROTOS / source).read_text():
            for suffix in ("_pb2_grpc.py", "_pb2_grpc.pyi"):
                (target / source.replace(".proto", suffix)).unlink()


if __name__ == "__main__":
    generate(Path(sys.argv[1]).resolve() if sys.argv[1:] else PROTOS.parent / "clients" / "python")
