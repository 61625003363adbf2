"""Made-up logs, laid out as nccl-tests and nvidia-smi print theirs."""

from shardplan.calibration import Evidence, Log, calibrate
from shardplan.cluster import load_cluster

SIZES = [1 << power for power in range(10, 32, 2)]


def nccl_log(kind, nodes, per_node, seconds=None, *, sizes=SIZES, listed=True, root=True, checked=True):
    """By default it takes 20 us, and then has a bus bandwidth of 100 GB/s."""
    ranks = nodes * per_node
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "permute": 1}.get(kind, (ranks - 1) / ranks)
    parts = 1 if kind in ("all_reduce", "permute") else ranks
    redop = "none" if kind in ("all_gather", "all_to_all") else "sum"
    wrong = "0" if checked else "N/A"
    in_place = "N/A" if kind in ("all_to_all", "permute") else wrong
    lines = ["# Using devices"] + [
        f"#  Rank {rank:2} Group  0 Pid {900 + rank:6} on host{rank // per_node} device {rank % per_node:2} "
        f"[0x{16 + rank % per_node:x}] NVIDIA H100 80GB HBM3"
        for rank in range(ranks * listed)
    ]
    lines.append(
        f"#  size  count  type  redop {'root' * root}  time  algbw  busbw #wrong  time  algbw  busbw #wrong"
    )
    for size in sizes:
        count = size // 4 // parts
        size = count * 4 * parts
        time = seconds(size) if seconds else 20e-6 + size * factor / 100e9
        digits = 0 if time >= 0.01 else 1 if time >= 1e-4 else 2
        half = f"{time * 1e6:7.{digits}f}  {size / time / 1e9:6.2f}  {size / time / 1e9 * factor:6.2f}"
        lines.append(
            f"{size:12}  {count:12}  float  {redop:>6}  {'-1' * root}  {half}  {wrong}  {half}  {in_place}"
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 12.3", ""])


def matrix(gpus, link, cards=0):
    """`link(a, b)` is the cell between two GPUs. Each card is next to an equal share of them."""
    names = [f"GPU{gpu}" for gpu in range(gpus)] + [f"NIC{card}" for card in range(cards)]
    lines = ["\t" + "\t".join([*names, "CPU Affinity", "NUMA Affinity"])]
    for gpu in range(gpus):
        cells = [" X " if other == gpu else link(gpu, other) for other in range(gpus)]
        cells += ["PIX" if gpu * cards // gpus == card else "NODE" for card in range(cards)]
        lines.append("\t".join([names[gpu], *cells, "0-31", "0"]))
    return "\n".join([*lines, "", "Legend:", "  X    = Self", ""])


def calibrated(*texts, **given):
    found = calibrate(Evidence([Log("log", text) for text in texts], **given))
    return load_cluster(found.cluster), "\n".join(found.notes)
