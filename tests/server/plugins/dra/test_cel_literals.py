"""Selectors that differ only in the strings they compare share one compiled program, but give their own results."""

import pytest

from moorage_server.manifests import read_object
from moorage_server.plugins.dra.cel import SelectorFailed, SelectorInvalid, compile_selector
from moorage_server.plugins.dra.cel.literals import extract_literals
from tests.support.objects import DRIVER, a_device, a_slice

OWN = f'device.attributes["{DRIVER}"]'
(DEVICE,) = read_object(a_slice("n", [a_device("gpu", {"memory": "40Gi"}, model="a100")])).devices

EXTRACTED = {
    f'{OWN}.model == "a100"': ["a100"],
    f"{OWN}.model != 'it\"s' && true": ['it"s'],
    f'{OWN}.model in ["a", "b"] || {OWN}["model"] in []': ["a", "b"],
    'quantity("1Gi").isLessThan(quantity( "2Gi" ))': ["1Gi", "2Gi"],
    f'"model" in {OWN} && {OWN}.model.matches("a.*")': [],
    f'{OWN}.model == "%d".format([1])': [],
    f'{OWN}.model == r"a100"': [],
    f'{OWN}.model == "a\\x3100"': [],
    'true // it\'s == "a"': [],
}


@pytest.mark.parametrize(("expression", "strings"), EXTRACTED.items())
def test_only_plain_compared_strings_are_extracted(expression, strings):
    assert extract_literals(expression)[1] == strings


def test_selectors_that_share_a_program_give_their_own_answers():
    models = [compile_selector(f'{OWN}.model == "{model}"') for model in ("a100", "h100", "")]
    memory = f'device.capacity["{DRIVER}"].memory.isGreaterThan(quantity("%s"))'
    sizes = [compile_selector(memory % size) for size in ("39Gi", "40Gi")]
    assert [each.matches(DRIVER, DEVICE) for each in (*models, *sizes)] == [True, False, False, True, False]
    with pytest.raises(SelectorFailed, match="40GB"):
        compile_selector(memory % "40GB").matches(DRIVER, DEVICE)


def test_an_error_quotes_the_real_text():
    with pytest.raises(SelectorInvalid) as error:
        compile_selector('device.driver == "mine" && nonsense')
    assert "column 28" in str(error.value)


@pytest.mark.parametrize("expression", ['"a\\é" == ""', '"\\u00é" == ""', 'b"\\xé" == b""'])
def test_a_bad_escape_before_a_wide_character_is_refused_cleanly(expression):
    with pytest.raises(SelectorInvalid, match="line 1"):
        compile_selector(expression)
