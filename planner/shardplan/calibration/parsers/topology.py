"""Reads the matrix that `nvidia-smi topo -m` prints."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardplan.calibration.parsers.pasted import Log, LogLine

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


class _MatrixRow(NamedTuple):
    line: LogLine
    cells: list[str]
    following: str


def read_topologies(log: Log) -> list[tuple[LogLine, Topology]]:
    """Each matrix in the log, with its first line."""
    matrices: list[tuple[LogLine, int, list[_MatrixRow]]] = []
    for line in log.lines:
        text = "" if " NCCL " in line.text else line.text.upper()
        if header := _HEADER.search(text):
            matrices.append((line, header[0].count("GPU"), []))
        for found in _ROW.finditer(text):
            cells = re.findall(_CELL, found[2])
            if not matrices and cells[0] == "X":  # a lone GPU, or a paste that starts below the heading
                matrices.append((line, 0, []))
            if not matrices:
                raise line.fault("the matrix lacks its first rows. Paste it whole.")
            rows = matrices[-1][2]
            if int(found[1]) != len(rows):
                raise line.fault(f"the row of GPU{len(rows)} should come here. Paste the matrix whole.")
            rows.append(_MatrixRow(line, cells, found[3]))
    if matrices and not any(rows for _, _, rows in matrices):
        raise matrices[0][0].fault("no rows of links follow this heading. Paste all of `nvidia-smi topo -m`.")
    return [(line, _topology(log, gpus, rows)) for line, gpus, rows in matrices if rows]


def _topology(log: Log, gpus: int, rows: list[_MatrixRow]) -> Topology:
    first, last = rows[0].line, rows[-1].line
    above = (line.text for line in islice(log.lines, first.number - 1))
    if not gpus and len(rows[0].cells) > len(rows) and "GPU0" not in "".join(above):
        raise first.fault("without the heading, GPUs cannot be told from network cards. Paste it too.")
    gpus = gpus or len(rows)
    if len(rows) != gpus:
        raise last.fault(f"the heading names {gpus} GPUs, but {len(rows)} have rows. Paste it whole.")
    width = max(gpus, *(len(row.cells) for row in rows))
    for gpu, (line, cells, following) in enumerate(rows):
        if len(cells) < width:
            cause = f"'{following[:20]}' is no kind of link" if following else "the row is cut off"
            raise line.fault(f"{cause}: GPU{gpu} has {len(cells)} of {width} links.")
        if [place for place, cell in enumerate(cells) if cell == "X"] != [gpu]:
            raise line.fault(f"X must stand in column {gpu + 1}, and only there. Paste it unchanged.")
        for other in range(gpu):
            if (here := cells[other]) != (there := rows[other].cells[gpu]):
                raise line.fault(f"the link to GPU{other} is {here} here, but {there} in that GPU's row.")
    nvlinks = tuple(tuple(int(cell[2:]) if "NV" in cell else 0 for cell in row.cells[:gpus]) for row in rows)
    cards = set()
    for row in rows:
        nearest = next((kind for kind in _NEARNESS if kind in row.cells[gpus:]), None)
        cards |= {place for place, cell in enumerate(row.cells[gpus:]) if cell == nearest}
    return Topology(nvlinks, len(cards))
