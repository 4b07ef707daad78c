"""Makes `python -m moorage` run the `moorage` command, which lives in the package `moorage_cli`."""

import importlib.util
import sys

_NO_COMMAND = (
    "Error: the `moorage` command is not installed, because moorage-client has only the Python library.\n"
    "To get both, uninstall moorage-client and install moorage."
)
_USAGE_ERROR = 2
"""The command's exit code for bad input. Python's usual 1 would tell a script that a pod does not fit."""

if __name__ == "__main__":
    if importlib.util.find_spec("moorage_cli") is None:
        print(_NO_COMMAND, file=sys.stderr)
        sys.exit(_USAGE_ERROR)

    from moorage_cli import main

    main(prog_name="moorage")
