"""A cluster file from timings, pasted logs and an observed step. The measuring itself is in `runtime`."""

from shardplan.calibration.calibrating import Evidence, calibrate
from shardplan.calibration.cluster_file import Calibration, cluster_text, comments_on
from shardplan.calibration.parsers.pasted import MAX_LOG_BYTES, Log

__all__ = ["MAX_LOG_BYTES", "Calibration", "Evidence", "Log", "calibrate", "cluster_text", "comments_on"]
