"""Reads the matrix that `nvidia-smi topo -m` prints."""

import re
from dataclasses import dataclass

import numpy as np

from shardplan.calibration.parsers.pasted import Log

_CELL = r"X|NV\d\d?|PIX|PXB|PHB|NODE|SYS|SOC"
# Pasting loses tabs, so a cell may touch the next.
_ROW = re.compile(rf"GPU ?(\d{{1,3}})((?:[\s,;]*(?:{_CELL}))+)[\s,;]*(?=(\S*))")
_HEADER = re.compile(r"GPU0(?:[\s,;]*GPU\d+)+")
_NEARNESS = ("PIX", "PXB", "PHB", "NODE", "SYS", "SOC")


@dataclass(frozen=True, slots=True)
class Topology:
    """One node."""

    nvlinks: tuple[tuple[int, ...], ...]
    """Between each two GPUs."""
    cards: int
    """The network cards that are the nearest to some GPU; 0 if the matrix lists none."""

    @property
    def gpus(self) -> int:
        return len(self.nvlinks)

    def islands(self) -> list[list[int]]:
        """The sets of GPUs that NVLink joins."""
        import networkx  # slow to import

        links = networkx.from_numpy_array(np.array(self.nvlinks))
        return sorted(map(sorted, networkx.connected_components(links)))


@dataclass(frozen=True, slots=True)
class _MatrixRow:
    line: int
    cells: list[str]
    following: str


def read_topologies(log: Log) -> list[tuple[int, Topology]]:
    """Each matrix in the log, with its first line."""
    matrices: list[tuple[int, int, list[_MatrixRow]]] = []
    for number, written in enumerate(log.lines, 1):
        line = "" if " NCCL " in written else written.upper()
        if header := _HEADER.search(line):
            matrices.append((number, header[0].count("GPU"), []))
        for found in _ROW.finditer(line):
            cells = re.findall(_CELL, found[2])
            if not matrices and cells[0] == "X":  # a lone GPU, or a paste that starts below the heading
                matrices.append((number, 0, []))
            if not matrices:
                raise log.fault(number, "the matrix lacks its first rows. Paste it whole.")
            rows = matrices[-1][2]
            if int(found[1]) != len(rows):
                raise log.fault(
                    number, f"the row of GPU{len(rows)} should come here. Paste the matrix whole."
                )
            rows.append(_MatrixRow(number, cells, found[3]))
    if matrices and not any(rows for _, _, rows in matrices):
        raise log.fault(
            matrices[0][0], "no rows of links follow this heading. Paste all of `nvidia-smi topo -m`."
        )
    return [(line, _topology(log, gpus, rows)) for line, gpus, rows in matrices if rows]


def _topology(log: Log, gpus: int, rows: list[_MatrixRow]) -> Topology:
    if not gpus and len(rows[0].cells) > len(rows) and "GPU0" not in "".join(log.lines[: rows[0].line - 1]):
        raise log.fault(
            rows[0].line, "without the heading, GPUs cannot be told from network cards. Paste it too."
        )
    gpus = gpus or len(rows)
    if len(rows) != gpus:
        raise log.fault(
            rows[-1].line, f"the heading names {gpus} GPUs, but {len(rows)} have rows. Paste it whole."
        )
    width = max(gpus, *(len(row.cells) for row in rows))
    for gpu, row in enumerate(rows):
        if len(row.cells) < width:
            cause = f"'{row.following[:20]}' is no kind of link" if row.following else "the row is cut off"
            raise log.fault(row.line, f"{cause}: GPU{gpu} has {len(row.cells)} of {width} links.")
        if [place for place, cell in enumerate(row.cells) if cell == "X"] != [gpu]:
            raise log.fault(
                row.line, f"X must stand in column {gpu + 1}, and only there. Paste it unchanged."
            )
        for other in range(gpu):
            if row.cells[other] != (mirrored := rows[other].cells[gpu]):
                raise log.fault(
                    row.line,
                    f"the link to GPU{other} is {row.cells[other]} here, but {mirrored} in that GPU's row.",
                )
    nvlinks = tuple(tuple(int(cell[2:]) if "NV" in cell else 0 for cell in row.cells[:gpus]) for row in rows)
    cards = set()
    for row in rows:
        nearest = next((kind for kind in _NEARNESS if kind in row.cells[gpus:]), None)
        cards |= {place for place, cell in enumerate(row.cells[gpus:]) if cell == nearest}
    return Topology(nvlinks, len(cards))
