"""Options given as text, as the command line and batch files give them."""

import pytest

from shardplan import InputError
from shardplan.sharding.options import Options


@pytest.mark.parametrize("name", ["batch", "seq", "micro_batch", "stages", "interleave"])
def test_a_count_is_read_as_typed_or_refused(name):
    for text, count in [("1,024", 1024), ("1e3", 1000), ("1 024", 1024), ("8.0", 8), ("1.000.000", 10**6)]:
        assert getattr(Options.read({name: text}), name) == count
    for text, cause in [("1.000", "such as 1000"), ("4.096", "such as 4096"), ("1,5", "not a whole number")]:
        with pytest.raises(InputError, match=cause):
            Options.read({name: text})


def test_other_numbers_are_read_as_typed():
    options = Options.read({"imbalance": "1,5", "time_limit": "1,5 min", "batch": "1,5M tokens"})
    assert (options.imbalance, options.time_limit, options.batch_tokens) == (1.5, 90, 3 << 19)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"for": "megatron"}, "Did you mean 'launcher'"),
        ({"batch": "4M"}, "For tokens, use --batch-tokens"),
        ({"batch_tokens": "8.000"}, "may mark thousands"),
        ({"batch_tokens": "10³"}, "no count"),
        ({"batch_tokens": "4" + " " * 80 + "M"}, "no count"),
        ({"imbalance": "1,250"}, "thousands or decimals"),
        ({"time_limit": True}, "give a number"),
        ({"mesh": "2x" * 10_000 + "2"}, "the limit is 64 sizes"),
        ({"recipe": "tp" + " " * 1_000_000 + "8"}, "tp must be a whole number"),
    ],
)
def test_a_doubtful_option_names_the_cause(given, cause):
    with pytest.raises(InputError, match=cause):
        Options.read(given)


@pytest.mark.parametrize("name", Options.model_fields)
def test_an_option_with_an_undecodable_byte_is_bad_input(name):
    with pytest.raises(InputError, match=r"An option has \\udcff"):
        Options.read({name: "a\udcff"})
