"""Times kernels and collectives on real ranks, for `shardplan.calibration`. Gloo and NCCL take the same code."""

from shardplan.runtime.measuring.running import calibrate_here, calibrate_on_ranks

__all__ = ["calibrate_here", "calibrate_on_ranks"]
