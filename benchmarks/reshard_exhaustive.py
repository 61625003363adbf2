"""The tests' check of values, gradients and bytes, on every pair of 2-D layouts of a 2x2x2 mesh.

    python -m benchmarks.reshard_exhaustive

Pending sums are included, and the shapes are even, uneven and with empty shards.
"""

import itertools

from shardplan.inputs.shapes import format_shape
from shardplan.resharding import all_layouts, reshard
from tests.runtime.test_redistribution import SHAPES_2D, assert_paths_exact

if __name__ == "__main__":
    pairs = list(itertools.product(all_layouts(2, 3, ["sum"]), repeat=2))
    for shape in SHAPES_2D:
        ran = assert_paths_exact([reshard(shape, (2, 2, 2), *pair) for pair in pairs])
        print(f"{format_shape(shape)}: {len(pairs)} paths exact, with steps {dict(ran)}", flush=True)
