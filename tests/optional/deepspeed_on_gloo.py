"""Runs exported scripts on DeepSpeed's ranks, without the minutes in which it would compile its CPU collectives."""

from tests.launchers.training import run_scripts


def run(runs):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return run_scripts(runs)
