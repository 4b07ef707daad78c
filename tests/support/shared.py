"""Finds the data sets that are read in place, beside the checkout."""

import gzip
import json
from pathlib import Path

SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_path(*parts):
    path = SHARED.joinpath(*parts)
    assert path.exists(), f"{path} is missing; tests marked 'shared' need the data sets beside the checkout"
    return path


def shared_cases(*parts):
    """The cases of a JSON Lines file under conformance/."""
    path = shared_path("conformance", *parts)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file]
