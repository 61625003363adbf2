"""What a plan's warnings say about its exports."""

from collections.abc import Iterator

from shardplan.errors import InputError
from shardplan.launchers.registry import LAUNCHERS, launcher_named
from shardplan.plans.needs import FLAGS, requirements, spell
from shardplan.sharding.config import ParallelConfig


def export_warnings(config: ParallelConfig) -> Iterator[str]:
    """Only an estimate gets this far with something that its launcher cannot express."""
    workload = config.workload
    if workload.options.launcher is None:
        yield from _launchers_needed([need for need in requirements(workload) if need in FLAGS])
        return
    launcher = launcher_named(workload.options.launcher)
    try:
        launcher.check(workload, config.cluster)
    except InputError as error:
        yield f"There is no export of this estimate. {error}"
    else:
        if reason := launcher.objection(config):
            yield f"There is no export of this estimate to {launcher}: {reason}."


def _launchers_needed(required: list[str]) -> Iterator[str]:
    if not required:
        return
    able = [
        name
        for name, launcher in LAUNCHERS.items()
        if all(
            "fp8" in launcher.precisions if need == "float8" else FLAGS[need] in launcher.features
            for need in required
        )
    ]
    ending = f". Exports that do: {', '.join(able)}." if able else ", and no export does all of that."
    yield f"This plan is for a launcher that does {spell(required)}. shardplan.parallelize does not{ending}"
