"""Validations whose ranks are forked, for tests of the comparison. A real rank imports torch anew."""

import io
import json
from contextlib import nullcontext
from unittest.mock import patch

import torch

import shardplan
from shardplan.validation import validating
from shardplan.validation.comparing import compare
from shardplan.validation.reference import make_case
from tests.ranks import on_ranks
from tests.training import faults


def validate(plan, fault=None, **options):
    def run_case(case, ranks, *_):
        torch.save(dict(case), saved := io.BytesIO())
        return json.loads(on_ranks(_compare, ranks, saved, fault)[0])

    with patch.object(validating, "run_case", run_case):
        return shardplan.validate(plan, **options)


def _compare(saved, fault):
    if fault:
        faults.install(fault)
    return json.dumps(compare(torch.load(io.BytesIO(saved.getvalue()), weights_only=True)))


def compare_all(ranks, runs):
    """From pairs of a plan and names in `faults.PATCHES` or None, each name's report. The ranks start once."""
    cases = [(make_case(plan, 1, None)[0], names) for plan, names in runs]
    return on_ranks(_compare_all, ranks, cases)[0]


def _compare_all(cases):
    reports = []
    for case, names in cases:
        reports.append({})
        for name in names:
            with faults.planted(name) if name else nullcontext():
                reports[-1][name] = compare(case)
    return reports
