"""Fuzzes each parser in a process of its own: `python -m tests.fuzz.run --minutes 10 [TARGET...]`.

Atheris, if it is installed, steers by coverage and stops at an input that takes 20 s or 2 GiB. Without it the changes
are purely random. An input that fails is saved in build/fuzz.
"""

import argparse
import importlib.util
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz.mutation import mutate
from tests.support.paths import ROOT

_FINDINGS = ROOT / "build" / "fuzz"
_MAX_INPUT_BYTES = 2**15
_POOL_SIZE = 200


def inputs(target, seed):
    """Generate mutated inputs without end. Send back whether each was accepted, so that it can be mutated further."""
    rng, pool = random.Random(seed), list(target.seeds)
    while True:
        data = mutate(rng, rng.choice(pool if rng.random() < 0.5 else target.seeds), target.seeds)
        if (yield data[:_MAX_INPUT_BYTES]) and len(data) <= _MAX_INPUT_BYTES:
            pool = [*pool[-_POOL_SIZE:], data]


def _targets():
    """Imported late, so that Atheris can instrument what they import."""
    return importlib.import_module("tests.fuzz.targets").TARGETS


def _fuzz_unguided(name, seconds, seed):
    target, end, runs = _targets()[name], time.monotonic() + seconds, 0
    series, accepted = inputs(target, seed), None
    while time.monotonic() < end:
        data, runs = series.send(accepted), runs + 1
        try:
            accepted = target.accepts(data)
        except Exception:
            (_FINDINGS / f"{name}-crash-{seed}").write_bytes(data)
            raise
    print(f"Done {runs} runs")


def _fuzz_guided(name, seconds, seed):
    import atheris

    with atheris.instrument_imports(include=["moorage_server", "moorage_store"]):
        target = _targets()[name]

    def change(data, longest, number):
        rng = random.Random(number)
        return mutate(rng, data, target.seeds)[:longest] if rng.random() < 0.7 else atheris.Mutate(data, longest)

    for number, data in enumerate(target.seeds):
        Path(f"seed-{number}").write_bytes(data)
    limits = [f"-max_total_time={seconds}", f"-max_len={_MAX_INPUT_BYTES}", "-timeout=20", "-rss_limit_mb=2048"]
    options = [f"-seed={seed}", f"-artifact_prefix={_FINDINGS}/{name}-", "-len_control=0"]
    atheris.Setup([name, ".", *limits, *options], target.accepts, custom_mutator=change)
    atheris.Fuzz()


def _run_in_subprocess(name, arguments):
    command = [sys.executable, "-m", __spec__.name, name, "--child", f"--minutes={arguments.minutes}"]
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory() as corpus:
        result = subprocess.run(
            [*command, f"--seed={arguments.seed}"],
            cwd=corpus,
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    output = result.stdout.decode(errors="replace")
    done = None if result.returncode else re.search(r"Done (\d+) runs", output)
    print(f"{name}: {int(done[1]):,} inputs, no fault" if done else f"{name} FAILED:\n{output[-4000:]}", flush=True)
    return bool(done)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    parser.add_argument("--minutes", type=float, default=10, help="for each target")
    parser.add_argument("--jobs", type=int, default=2, help="how many targets run at once")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        fuzz = _fuzz_guided if importlib.util.find_spec("atheris") else _fuzz_unguided
        return fuzz(arguments.targets[0], max(1, round(60 * arguments.minutes)), arguments.seed)
    if set(arguments.targets) - set(_targets()):
        parser.error(f"the targets are {', '.join(_targets())}")
    _FINDINGS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = list(pool.map(lambda name: _run_in_subprocess(name, arguments), arguments.targets or _targets()))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
