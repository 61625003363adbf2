"""Pasted logs read as clean ones do, and the rest get their line and the reason."""

import random
import re

import pytest

from shardplan import InputError
from shardplan.calibration import Evidence, Log
from shardplan.calibration.gpu_names import preset_named
from shardplan.cluster.hardware import COLLECTIVES
from tests.calibration.printed import SIZES, calibrated, matrix, nccl_log
from tests.models import SHARED

GATHER = nccl_log("all_gather", 1, 2)  # its rows start on line 5
PAIRS = matrix(4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS", cards=2)


def read(text):
    evidence = Evidence([Log("log", text)])
    return [(t.kind, t.ranks, t.per_node, t.device, t.times) for t in evidence.tables], evidence.topology


def each_line(change):
    return lambda text: "\n".join(map(change, text.splitlines()))


@pytest.mark.parametrize("kind", COLLECTIVES)
@pytest.mark.parametrize("root", [True, False])
def test_the_collective_and_its_ranks_follow_from_the_columns(kind, root):
    for nodes, per_node in ((1, 2), (1, 3), (2, 1), (1, 8), (4, 8)):
        listed = kind == "permute"
        ((found, ranks, _, _, times),), _ = read(nccl_log(kind, nodes, per_node, root=root, listed=listed))
        assert (found, list(ranks), len(times)) == (kind, [nodes * per_node], len(SIZES))


@pytest.mark.parametrize(("kind", "redop"), [("all_gather", ""), ("reduce_scatter", "sum")])
@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_a_table_from_before_2020_has_busbw_under_algbw(kind, redop, ranks):
    lines, times = [f"#  size  count  type  {'redop' * bool(redop)}  time  algbw  busbw  error"], []
    for count in (1 << power for power in range(0, 26, 2)):
        size = 4 * count * ranks
        microseconds = round(20 + size / 50e3, 1)
        rate = 4 * count * (ranks - 1) / microseconds / 1000
        lines.append(
            f"{size}  {count}  float  {redop}" + f"  {microseconds}  {rate:.2f}  {rate:.2f}  0e+00" * 2
        )
        times.append((size, microseconds / 1e6))
    assert read("\n".join(lines))[0] == [(kind, range(ranks, ranks + 1), None, None, tuple(times))]


def test_too_many_ranks_to_tell_apart_are_settled_by_the_cluster_or_refused():
    text = nccl_log("all_reduce", 256, 8, listed=False)
    with pytest.raises(InputError, match=r"line 3: the columns are those of \d+ to \d+ ranks"):
        calibrated(text, device="h100")
    assert "all_reduce on 256 × 8" in calibrated(text, device="h100", nodes=256)[1]


PASTES = {
    "mpirun": each_line(lambda line: f"[1,0]<stdout>:{line}"),
    "srun": each_line(lambda line: f" 0: {line}"),
    "timestamps": each_line(lambda line: f"2025-01-02T03:04:05Z {line}"),
    "mail": each_line(lambda line: f"> > {line}"),
    "markdown": each_line(lambda line: f"| {' | '.join(line.split())} |"),
    "colour": each_line(lambda line: f"\x1b[4m{line}\x1b[0m"),
    "web": lambda text: text.replace(" ", "\u00a0").replace("\t", "&nbsp;").replace("-1", "\u22121"),
    "windows": lambda text: text.replace("\n", "\r\n"),
    "lost tabs": lambda text: text.replace("\t", "").replace("0-31", " 0-31"),
    "decimal commas": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text),
    "prose": lambda text: f"Here is what 2 of our 16 nodes say:\n```\n{text}```\nThanks",
    "debugging": lambda text: text.replace(
        "  -1", "  -1host0:7:7 [0] NCCL INFO a\nhost0:7:8 [0] NCCL INFO b\n"
    ),
}


@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_reads_as_the_clean_log(paste):
    text = PAIRS + nccl_log("all_reduce", 2, 4) + GATHER
    tables, topology = read(text)
    assert [table[0] for table in tables] == ["all_reduce", "all_gather"] and topology.cards == 2
    assert read(PASTES[paste](text)) == (tables, topology)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n" * 200_001, "log has over 200,000 lines"),
        ("\nhello", "line 2: from here to the end there is no table"),
        (GATHER[: GATHER.index("-1") + 12], "line 5: the row is cut off"),
        (GATHER[: GATHER.index("#wrong")], "line 4: no rows follow"),
        (GATHER.replace("20.01", "2O.01"), "line 5: '2o.01' stands where a time"),
        (GATHER.replace("20.01", "90.01"), "line 5: algbw is not the size over the time"),
        (GATHER.replace("  0  ", "  17  "), "line 5: 17 values came out wrong"),
        (GATHER.replace(" 1024 ", " 1,024 "), "line 5: a row must start with a size"),
        (GATHER.replace(": 0 OK", ": 3 FAILED"), "line 16: the test failed"),
        (GATHER.replace("  -1  ", "  0  "), "line 5: no plan uses"),
        (nccl_log("all_gather", 1, 2, checked=False), "line 5: this may be an all-gather or an all-to-all"),
        (nccl_log("all_reduce", 1, 1), "busbw is 0, so this ran on one GPU"),
        (
            nccl_log("all_reduce", 2, 2).replace("host1 device  1", "host2 device  1"),
            "line 4: the hosts have un",
        ),
        (PAIRS.replace("NV4", "NV2", 1), "line 3: the link to GPU0 is NV4 here, but NV2"),
        (PAIRS.replace("SYS", "WAT", 1), "line 2: 'WAT' is no kind of link"),
        (PAIRS[: PAIRS.index("\nGPU3")], "line 4: the heading names 4 GPUs, but 3 have rows"),
        (PAIRS.partition("\n")[2], "line 1: without the heading"),
        (PAIRS + PAIRS.replace("NV4", "PIX"), "line 9: this node differs"),
    ],
    ids=lambda value: value[:40] if len(value) < 70 else "",
)
def test_a_log_that_cannot_be_read_gets_its_line_and_the_reason(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


def test_a_programs_name_decides_only_what_the_columns_leave_open():
    unchecked = nccl_log("all_to_all", 1, 4, checked=False)
    assert read(f"$ ./alltoall_perf -c 0\n{unchecked}")[0][0][0] == "all_to_all"
    assert read(f"Linking all_reduce_perf\n{GATHER}")[0][0][0] == "all_gather"


def test_damage_is_refused_or_leaves_the_large_timings_true():
    rng, (((*_, clean),), _) = random.Random(0), read(GATHER)
    for _ in range(600):
        at = rng.randrange(len(GATHER + PAIRS))
        text = (GATHER + PAIRS)[:at] + rng.choice(["", "7", " ", "\n", "x", "."]) + (GATHER + PAIRS)[at + 1 :]
        try:
            tables, _ = read(text)
        except InputError as error:
            assert re.match(r"log, line \d+: ", str(error))
            continue
        for size, seconds in (time for *_, times in tables for time in times if time[0] >= 1 << 20):
            assert seconds == pytest.approx(dict(clean)[size], rel=0.01), text


@pytest.mark.parametrize(
    ("gpus", "link", "levels"),
    [
        (8, lambda a, b: "NV18", [(8, "nvls", 450e9)]),
        (8, lambda a, b: "NV8", [(8, "nvls", 200e9)]),
        (4, lambda a, b: "NV6", [(4, "direct", 7 * 150e9)]),
        (4, lambda a, b: "NV12" if a // 2 == b // 2 else "SYS", [(2, "pcie", 32e9), (2, "nvswitch", 300e9)]),
        (3, lambda a, b: "NV12" if a + b == 1 else "SYS", [(3, "pcie", 32e9)]),
        (2, lambda a, b: "PHB", [(2, "pcie", 32e9)]),
    ],
)
def test_a_matrix_gives_the_levels_of_a_node(gpus, link, levels):
    cluster, _ = calibrated(matrix(gpus, link), device="h100")
    assert [(level.size, level.kind, level.bytes_per_second) for level in cluster.levels] == levels


def test_gpus_share_their_cards_and_islands_that_are_not_neighbours_get_an_order():
    crossed = matrix(4, lambda a, b: "NV4" if a % 2 == b % 2 else "SYS", cards=1)
    cluster, notes = calibrated(crossed, device="h100", nodes=3)
    assert (cluster.devices, cluster.levels[0].bytes_per_second) == (12, 400e9 / 8 / 4)
    assert "CUDA_VISIBLE_DEVICES=0,2,1,3" in notes


def test_a_gpus_name_finds_its_preset_and_no_look_alike():
    names = {"NVIDIA A100-SXM4-40GB": "a100-40gb", "NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}
    names |= {"NVIDIA GeForce RTX 4090": "rtx4090", "AMD Instinct MI300X": "mi300x"}
    assert {name: preset_named(name).device.name for name in names} == names
    assert not any(
        map(preset_named, ["NVIDIA H100 PCIe", "Tesla V100-SXM2-16GB", "NVIDIA GH200 480GB", "A10"])
    )


@pytest.mark.skipif(not (SHARED / "cluster-logs").exists(), reason="needs ../shared/cluster-logs")
def test_real_logs():
    found = {}
    for file in (SHARED / "cluster-logs").glob("*.txt"):
        tables, topology = read(file.read_text())
        found[file.stem] = (
            (topology.gpus, len(topology.islands())) if topology else (tables[0][0], *tables[0][1])
        )
    known = {
        "nccl-allgather-2gpu-bf16": ("all_gather", 2),
        "nccl-allreduce-2x8-a100": ("all_reduce", 16),
        "nccl-allreduce-8xh100-mpirun-prefix": ("all_reduce", 8),
        "topo-2gpu-nv12-mlx5": (2, 1),
        "topo-2x5090-pcie": (2, 2),
        "topo-8gpu-nv18-glued-columns": (8, 1),
        "topo-8xa40-nvlink-pairs": (8, 4),
        "topo-8xh100-no-nics": (8, 1),
    }
    assert {name: found[name] for name in known} == known
