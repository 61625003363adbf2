import pytest

import shardplan
from shardplan import InputError, Plan
from tests.models import cluster, mlp


@pytest.fixture(scope="module")
def plan():
    return shardplan.plan(mlp(), cluster(2, 2), mesh=(2, 2), precision="fp32", pins={"fc1.weight": "S1,R"})


def test_a_saved_plan_reads_back_equal_and_keeps_fields_from_later_versions(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").to_dict() == plan.to_dict()
    assert Plan.from_dict(plan.to_dict() | {"later": 1}).to_dict()["later"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"requires": ["time-travel"]}, "requires time-travel"),
        ({"format": 2}, "upgrade"),
        ({"passes": "x"}, "passes"),
    ],
)
def test_a_plan_that_cannot_be_read_is_refused(plan, change, message):
    with pytest.raises(InputError, match=message):
        Plan.from_dict(plan.to_dict() | change)


def test_the_id_names_the_request_and_the_digest_the_decisions(plan):
    options = {"precision": "FP32", "pins": ["fc1.weight=S1,R"]}
    again = shardplan.plan(mlp(), cluster(2, 2), mesh="2x2", **options)
    patient = shardplan.plan(mlp(), cluster(2, 2), mesh="2x2", time_limit=99, **options)
    other = shardplan.plan(mlp(), cluster(2, 2), mesh="2x2", precision="fp32", pins={"fc1.weight": "R,S1"})
    assert (again.id, again.digest) == (plan.id, plan.digest)
    assert patient.id != plan.id
    assert patient.digest == plan.digest != other.digest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bacth": 3}, "no option 'bacth'. Did you mean 'batch'"),
        ({"batch": 0}, "batch: Input should be greater"),
        ({"batch": 10, "micro_batch": 4}, "not a multiple of the micro-batch"),
        ({"precision": "int4"}, "one of bf16-mixed, bf16, fp32"),
        ({"mesh": "3x2"}, "has 6 devices"),
        ({"seq": 128}, "has no sequence"),
        ({"recipe": "tp=3"}, "takes 3 devices"),
        ({"recipe": "fsdp=4"}, "Did you mean 'shard'"),
        ({"recipe": "zero=4"}, "from 1 to 3"),
        ({"pins": {"fc3.*": "R,R"}}, r"pin 'fc3.\*' matches no parameter"),
        ({"pins": {"fc1": "R,R"}}, r"Did you mean 'fc1\*'"),
        ({"pins": {"fc1.weight": "S0"}}, "cannot hold for fc1.weight"),
        ({"pins": {"fc1.weight": "S1,R"}}, "axis 1 is not in the mesh"),
        ({"pins": {"fc1.weight": "R,R+sum0"}}, "pending reduction"),
        ({"freeze": "*"}, "nothing to train"),
    ],
)
def test_a_bad_option_names_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        shardplan.plan(mlp(), cluster(4), **options)
