"""The checks that drive `moorage serve` from outside, through reflection alone."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.servers import program
from tests.support.shared import shared_path

pytestmark = pytest.mark.shared


def check(tool, *arguments):
    environment = {
        **os.environ,
        "MOORAGE": f"{sys.executable} -m moorage",
        "REDIS_SERVER": str(program("redis-server")),
    }
    command = [sys.executable, "-B", shared_path("tools", tool), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("suites", ["scheduler", "allocator selectors", "reports"])
def test_recorded_cases_agree(suites):
    result = check("conform.py", *suites.split())
    right, total = map(int, re.search(r"^(\d+) of (\d+) cases right$", result.stdout, re.MULTILINE).groups())
    assert (result.returncode, right) == (0, total), result.stdout
    assert total > 0


def test_nothing_is_given_twice_or_left_over_when_workers_race():
    result = check("contend.py", "--repeat", "1")
    assert result.returncode == 0, result.stdout + result.stderr
