"""`calibrate`: from all that is known of a cluster to its file."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardplan.calibration.cluster_file import Calibration, cluster_document
from shardplan.calibration.fitting.fit_kernels import fit_device
from shardplan.calibration.fitting.fit_links import fit_links
from shardplan.calibration.fitting.observed import correct, with_correction
from shardplan.calibration.gpu_names import preset_named, stand_in
from shardplan.calibration.levels import node_size, units_of, with_topology
from shardplan.calibration.parsers.nccl_tests import Table, read_tables
from shardplan.calibration.parsers.pasted import Log
from shardplan.calibration.parsers.topology import Topology, read_topologies
from shardplan.calibration.timings import CollectiveTiming, Fit, Machine, Measurements
from shardplan.cluster import Cluster, load_cluster
from shardplan.cluster.presets import Preset, device_presets, preset
from shardplan.errors import InputError
from shardplan.plans.plan import Plan

_POOR_FIT = 0.2


class Evidence:
    """What the user gave, read and checked. `cluster` is where to start; without it, `device` and `nodes`."""

    def __init__(
        self,
        logs: Sequence[Log] = (),
        *,
        cluster: Cluster | None = None,
        device: str | None = None,
        nodes: int | None = None,
        plan: Plan | None = None,
        step_seconds: float | None = None,
    ) -> None:
        if cluster and (device or nodes):
            raise InputError("A cluster has its own device and nodes. Give either it, or those.")
        if (plan is None) != (step_seconds is None):
            raise InputError("An observed step needs both its time and the plan that ran.")
        if step_seconds is not None and step_seconds <= 0:
            raise InputError("The observed step time must be more than zero.")
        planned = load_cluster(plan.cluster, allow_files=False) if plan else None
        if not (cluster or device or nodes):
            cluster = planned
        if mixed := next((each for each in (cluster, planned) if each and each.pools), None):
            raise InputError(
                f"{mixed.name} is mixed. Calibrate each pool alone, and list the results under 'pools'."
            )
        self.cluster, self.preset, self.nodes = cluster, preset(device) if device else None, nodes
        self.plan, self.step_seconds = plan, step_seconds
        self.notes: list[str] = []
        self.tables: list[Table] = []
        self.topology: Topology | None = None
        for log in logs:
            self._read(log)

    def _read(self, log: Log) -> None:
        tables, topologies = read_tables(log, self.notes), read_topologies(log)
        if not tables and not topologies:
            first = next((line for line in log.lines if line.text.strip()), log.lines[0])
            raise first.fault(
                "from here to the end there is no table of nccl-tests (size, count, type, ...) and no matrix of "
                "`nvidia-smi topo -m` (GPU0, GPU1, ...)."
            )
        self.tables += tables
        for line, topology in topologies:
            if self.topology not in (None, topology):
                raise line.fault("this node differs from an earlier one. A cluster has one kind of node.")
            self.topology = topology

    def start(self, machine: Machine | None, notes: list[str]) -> Cluster:
        """The cluster before any timing is used."""
        names = [machine.device] if machine else []
        names = list(dict.fromkeys(names + [table.device for table in self.tables if table.device]))
        cluster = self.cluster or self._usual_cluster(names, machine, notes)
        device = cluster.device.name
        if machine and (machine.device == "cpu") != (device == "cpu") and preset_named(device):
            raise InputError(f"The ranks run on {machine.device}, which cannot measure {device}.")
        for name in names:
            if device not in (name, (known := preset_named(name)) and known.device.name):
                notes.append(f"The timings are of {name[:64]}, which is taken to be {device}.")
        if self.topology is None:
            return cluster
        if (gpus := self.topology.gpus) != (size := node_size(cluster)):
            raise InputError(f"The matrix has {gpus} GPUs, but the cluster's nodes have {size}.")
        return with_topology(cluster, self.topology, notes)

    def _usual_cluster(self, names: list[str], machine: Machine | None, notes: list[str]) -> Cluster:
        """The least one that holds every run. A log may be of part of a node, so a stated cluster gets full ones."""
        known = self.preset or _detected(names, machine)
        seen = [(table.ranks[0] // table.per_node, table.per_node) for table in self.tables if table.per_node]
        seen += [(machine.nodes, machine.per_node)] if machine else []
        unplaced = [table for table in self.tables if not table.per_node]
        sizes = [size for _, size in seen] + [min(table.ranks[0], known.node.size) for table in unplaced]
        per_node = max(sizes, default=known.node.size)
        if self.topology:
            per_node = self.topology.gpus
        elif per_node < known.node.size and known.device.name != "cpu":
            ran = f"{per_node} GPU{'s' * (per_node > 1)} that ran on each"
            if (self.preset or self.nodes) and not machine:
                per_node = known.node.size
                taken = f"the preset's {per_node} GPUs, not the {ran}"
            else:
                taken = f"only the {ran}"
            notes.append(f"Nodes are taken to have {taken}. For another size, give a matrix or a cluster.")
        seen += [_placed(table, per_node, (self.nodes or 0) * per_node) for table in unplaced]
        most = max((count for count, _ in seen), default=1)
        nodes = self.nodes or most
        return Cluster.of_preset(known, (nodes, per_node) if max(nodes, most) > 1 else (per_node,))

    def timings(self, cluster: Cluster, notes: list[str]) -> list[CollectiveTiming]:
        found = []
        for table in self.tables:
            nodes, per_node = _placed(table, node_size(cluster), cluster.devices)
            try:
                units = units_of(cluster, nodes, per_node)
            except InputError as error:
                raise table.line.fault(str(error)) from error
            how = "" if table.per_node else " It does not list them all, so they are taken to fill nodes."
            notes.append(f"{table.line}: {table.kind} on {nodes} × {per_node} GPUs.{how}")
            if nodes > 1 and per_node < node_size(cluster):
                notes.append(
                    f"{table.line}: if GPUs share network cards, full nodes will be slower than this."
                )
            found += [CollectiveTiming(table.kind, units, *time) for time in table.times]
        return found


def _detected(names: Sequence[str], machine: Machine | None) -> Preset:
    if known := preset_named(names[0]) if names else None:
        return known
    if machine:
        return stand_in(machine)
    cause = f"There is no preset for {names[0][:64]}" if names else "Nothing here names the GPU"
    raise InputError(
        f"{cause}. Give the device ({', '.join(device_presets())}), or a cluster file with its numbers."
    )


def _placed(table: Table, node_devices: int, devices: int) -> tuple[int, int]:
    """The nodes of a table's ranks, and how many each had."""
    if table.per_node:
        return table.ranks[0] // table.per_node, table.per_node
    least, stop = table.ranks.start, table.ranks.stop
    in_one = range(least, min(stop, node_devices))
    in_full = range(math.ceil(least / node_devices) * node_devices, stop, node_devices)
    possible = [devices] if devices in in_one or devices in in_full else [*in_one[:2], *in_full[:2]]
    if len(possible) != 1:
        count = f"{table.ranks[0]} to {table.ranks[-1]}" if len(table.ranks) > 1 else table.ranks[0]
        raise table.line.fault(
            f"the columns are those of {count} ranks, which does not say how many nodes of {node_devices} ran. "
            "Paste the list of devices too, or give the cluster."
        )
    return math.ceil(possible[0] / node_devices), min(possible[0], node_devices)


def calibrate(evidence: Evidence, measured: Measurements | None = None) -> Calibration:
    notes = list(evidence.notes)
    cluster = evidence.start(measured.machine if measured else None, notes)
    timings = evidence.timings(cluster, notes) + list(measured.collectives if measured else ())
    fits: list[Fit] = []
    if (timings or measured) and cluster.device.correction != 1:
        notes.append("The earlier correction from an observed step is dropped, since the timings replace it.")
        cluster = with_correction(cluster, 1)
    if measured:
        name = measured.machine.device
        has_datasheet = name != "cpu" and bool(evidence.cluster or evidence.preset or preset_named(name))
        device, fits = fit_device(cluster.device, measured, has_datasheet=has_datasheet)
        cluster = replace(cluster, device=device)
    elif timings or evidence.topology:
        notes.append("No kernel was timed, so the device's speed is assumed.")
    if timings or measured or evidence.topology:
        cluster, more = fit_links(cluster, timings, notes)
        fits += more
    else:
        notes.append("No kernel or collective was timed, so their speeds are assumed to be as stated.")
    notes += [
        f"The fit to {fit.what} is poor. Measure again when nothing else runs, with every level stated."
        for fit in fits
        if fit.error > _POOR_FIT
    ]
    if evidence.plan and evidence.step_seconds:
        cluster, fit = correct(cluster, evidence.plan, evidence.step_seconds, notes)
        fits.append(fit)
    document = cluster_document(cluster)
    load_cluster(document)  # so that no file is written that a plan would refuse
    return Calibration(document, fits, notes)
