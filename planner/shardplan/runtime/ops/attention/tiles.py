"""Cuts the scores that queries see into tiles, each of which is one call of a fused kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from shardplan.graph.ops.visibility import BLOCK as BLOCK
from shardplan.runtime.ops.attention.sight import Sight

UNLIMITED = -1
Index = tuple[slice, slice, slice]
"""By sample, head and position."""


class Band(NamedTuple):
    """The diagonals of a tile that are visible, as `triu` and `tril` number them."""

    low: int
    high: int


class Runs(NamedTuple):
    """What variable-length flash attention takes. It aligns each run's last query with its last key."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    """The lengths of the runs, which follow each other through all of the tile's samples."""
    behind: int
    ahead: int
    """How many keys a query sees on each side of the one that it is aligned with."""


@dataclass(frozen=True, slots=True)
class Tile:
    samples: range
    rows: range
    columns: range
    """Places in the query and in the key."""
    is_causal: bool = False
    band: Band | None = None
    runs: Runs | None = None
    adds: bool = False
    """The tile before it has the same rows."""

    @property
    def queries(self) -> Index:
        return as_slice(self.samples), slice(None), as_slice(self.rows)

    @property
    def keys(self) -> Index:
        return as_slice(self.samples), slice(None), as_slice(self.columns)


def as_slice(positions: range) -> slice:
    return slice(positions.start, positions.stop)


def tiles_of(
    sight: Sight, samples: int, rows: range, keys: range, has_flash: bool, first_row: int = 0
) -> list[Tile]:
    """Returns the tiles for a query and a key that hold these positions of the sequence, the query from `first_row`.

    Under a causal mask or a window, the keys include the queries' own. Otherwise causal keys all come earlier.
    """
    tiles: list[Tile] = []
    for group in sight.groups(samples) if samples else ():
        pieces = list(sight.pieces(group.start, rows, keys))
        tiles += _in_runs(sight, group, pieces) if has_flash else _in_rectangles(sight, group, pieces)
    if len(tiles) == samples > 1 and all(
        tile.runs and (tile.rows, tile.columns) == (rows, keys) for tile in tiles
    ):
        runs = [tile.runs for tile in tiles if tile.runs]
        if len({each[2:] for each in runs}) == 1:
            queries = tuple(size for each in runs for size in each.queries)
            seen = tuple(size for each in runs for size in each.keys)
            tiles = [replace(tiles[0], samples=range(samples), runs=Runs(queries, seen, *runs[0][2:]))]
    return [
        replace(
            tile, rows=_moved(tile.rows, first_row - rows.start), columns=_moved(tile.columns, -keys.start)
        )
        for tile in tiles
    ]


def _moved(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)


def _in_runs(sight: Sight, samples: range, pieces: list[tuple[range, range]]) -> Iterator[Tile]:
    """Neighbouring segments share a call of variable-length flash attention."""

    def window(piece: tuple[range, range]) -> tuple[int, int]:
        rows, keys = piece
        if sight.window is None:
            return UNLIMITED, 0 if sight.is_causal and keys.stop > rows.start else UNLIMITED
        shift = keys.stop - rows.stop
        return sight.window - 1 + shift, 0 if sight.is_causal else sight.window - 1 - shift

    for (behind, ahead), group in groupby(pieces, window):
        rows, keys = zip(*group, strict=True)
        is_causal = sight.is_causal and ahead == 0
        tile = Tile(
            samples, range(rows[0].start, rows[-1].stop), range(keys[0].start, keys[-1].stop), is_causal
        )
        if len(rows) == 1 and sight.window is None and (not is_causal or rows == keys):
            yield tile
            continue
        runs = Runs(tuple(map(len, rows)), tuple(map(len, keys)), behind, ahead)
        # Parts of several samples would have to be copied to lie one after another.
        yield from (replace(tile, samples=range(sample, sample + 1), runs=runs) for sample in samples)


def _in_rectangles(sight: Sight, samples: range, pieces: list[tuple[range, range]]) -> Iterator[Tile]:
    """For kernels that know only a causal square. A window takes blocks of queries, each with a mask."""
    window = sight.window
    for rows, keys in pieces:
        if window and max(rows.stop - keys.start, keys.stop - rows.start) > window:
            size = min(max(window // 2, BLOCK // 4), BLOCK)
            for start in range(rows.start, rows.stop, size):
                block = range(start, min(start + size, rows.stop))
                seen = sight.keys_for(block, keys)
                own = block.start - seen.start
                band = Band(own - window + 1, own if sight.is_causal else own + window - 1)
                yield Tile(samples, block, seen, band=band)
        elif sight.is_causal and keys.stop > rows.start:
            yield Tile(samples, rows, rows, is_causal=True)
            if earlier := range(keys.start, rows.start):
                yield Tile(samples, rows, earlier, adds=True)
        else:
            yield Tile(samples, rows, keys)
