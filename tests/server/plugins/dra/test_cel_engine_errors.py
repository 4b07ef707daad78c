"""The CEL engine reports errors only as text. These tests fail if a new version changes the wording that we read."""

import pytest

from moorage_server.plugins.dra.cel.checker import parse
from moorage_server.plugins.dra.cel.errors import read_engine_error
from moorage_server.plugins.dra.cel.runtime import CelProgram, EvaluationError


def parse_error(expression):
    with pytest.raises(RuntimeError) as error:
        parse(expression)
    return read_engine_error(error.value)


def evaluation_error(expression):
    with pytest.raises(EvaluationError) as error:
        CelProgram(parse(expression)).run({})
    return error.value


def test_deep_nesting_is_recognised():
    assert parse_error("[" * 200 + "]" * 200).too_deep


def test_a_syntax_error_has_its_position_and_no_status_code():
    error = parse_error("true &&")
    assert not error.too_deep
    assert error.message.startswith("line 1, column 8: ")


def test_the_iteration_limit_is_recognised():
    error = evaluation_error("lists.range(200).all(a, lists.range(200).all(b, true))")
    assert str(error) == "its loops took more than the limit of 10,000 turns"


@pytest.mark.parametrize(("expression", "key"), [("{'a': 1}.b", "b"), ("{'a': 1}['b c']", "b c"), ("1 / 0", None)])
def test_a_missing_key_is_recognised(expression, key):
    assert evaluation_error(expression).missing_key == key
