import pytest

import shardplan
from shardplan import InputError
from shardplan.inputs.token_counts import parse_tokens
from shardplan.sharding.options import Options
from tests.models import MLP, llama


@pytest.mark.parametrize(
    "text",
    ["2T", " 2 t ", "2 trillion tokens", "2000B", "2e12", "2,000,000,000,000", 2e12, "0,002e15", "2.0T tok"],
)
def test_tokens_read_as_people_say_them(text):
    assert parse_tokens(text, "the tokens") == 2 * 10**12


@pytest.mark.parametrize("text", ["", "T", "-2T", "0", "2 X", "1,500T", "nan", True, "1.5", "9e99T", [2]])
def test_what_is_no_count_of_tokens_is_refused(text):
    with pytest.raises(InputError, match="The tokens"):
        parse_tokens(text, "the tokens")


def test_a_batch_in_tokens_gives_the_plan_of_its_samples():
    assert Options.read({"batch": "4M tokens"}) == Options(batch_tokens=4 << 20)
    asked = {"cluster": "h100:2", "recipe": "shard=2", "seq": 64, "recompute": "none", "micro_batch": 8}
    plan = shardplan.estimate(llama(), batch_tokens="1K", **asked)
    assert (plan.workload.batch, plan.workload.assumed) == (16, [])
    assert plan.digest == shardplan.estimate(llama(), batch=16, **asked).digest


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_tokens": 1000}, r"960 \(15 samples\) or 1,024 \(16 samples\)"),
        ({"batch_tokens": 1024, "batch": 16}, "not both"),
        ({"batch_tokens": 1024, "micro_batch": 3}, "micro-batch of 3"),
        ({"batch_tokens": "1T"}, "limit for a batch"),
        ({"batch": "4M"}, "--batch-tokens"),
    ],
)
def test_tokens_that_make_no_batch_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        shardplan.plan(llama(), "h100:2", seq=64, **options)
    with pytest.raises(InputError, match="no sequence"):
        shardplan.plan(MLP, "h100:2", batch_tokens="1K")
