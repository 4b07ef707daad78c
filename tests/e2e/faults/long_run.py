"""The long fault run: `python -m tests.e2e.faults.long_run`. With --history, it checks a saved history again."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from tests.e2e.faults.checker import check
from tests.e2e.faults.fleet import Fleet
from tests.e2e.faults.history import UNKNOWN, History
from tests.e2e.faults.run import check_and_save, record

_ANSWERS_A_ROUND = 17_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000, help="answered calls, at least")
    parser.add_argument("--faults", type=int, default=100, help="at least")
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    parser.add_argument("--history", type=Path)
    arguments = parser.parse_args()
    if arguments.history:
        return _report(check(History.load(arguments.history)).violations)
    seed, began, answered, faults, counts = arguments.seed, time.monotonic(), 0, Counter(), Counter()
    while answered < arguments.operations or faults.total() < arguments.faults:
        history = record(seed, answers=min(_ANSWERS_A_ROUND, arguments.operations), faults=2 * Fleet.FAULTS)
        verdict = check_and_save(history)
        if verdict.violations:
            return _report(verdict.violations)
        answered += sum(call.status not in UNKNOWN for call in history.calls)
        faults.update(name for _, name in history.faults)
        counts += verdict.counts
        print(
            f"seed {seed}: {answered:,} answers, {faults.total()} faults, {time.monotonic() - began:.0f} s", flush=True
        )
        seed += 1
    for name, count in (*sorted(faults.items()), *sorted(counts.items())):
        print(f"{count:10,}  {name}")
    return _report([])


def _report(violations):
    print("\n".join(violations[:20]) or "no violation")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
