import sys

from tests.manual.pages import run
from tests.support.paths import ROOT
from tests.support.programs import program


def test_the_protos_are_clean_and_the_stubs_are_current(tmp_path):
    assert run([program("buf"), "lint", "protos"]).returncode == 0
    assert run([sys.executable, "-m", "protos.generate", tmp_path]).returncode == 0
    made = {path.name: path.read_text() for path in (tmp_path / "moorage/v1").iterdir()}
    kept = (ROOT / "clients/python/moorage/v1").glob("*_pb2*")
    assert {path.name: path.read_text() for path in kept} == made
