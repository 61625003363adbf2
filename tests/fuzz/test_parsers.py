import pytest

from tests.fuzz.parsers import PARSERS


@pytest.mark.parametrize("name", PARSERS)
def test_the_fuzzer_starts_from_sound_inputs(name):
    """One that is refused would keep the fuzzer at the parser's door."""
    read, seeds, _ = PARSERS[name]
    assert seeds
    for seed in seeds:
        read(seed)
