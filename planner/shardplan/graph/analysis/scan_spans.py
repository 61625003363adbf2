"""The nodes that can stay split by heads, with whole sequences, where the rest of the model splits its sequences."""

from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph


def scan_spans(analysis: AnalyzedGraph) -> frozenset[int]:
    """The scans, and what lies between two of them with no product on the way, as after a causal convolution."""
    rows = analysis.rows
    scans = {index for index in analysis.operators if rows[index].scan}
    if not scans:
        return frozenset()
    light = [index for index in analysis.operators if rows[index].kernel in ("memory", "view")]
    after, before = set(scans), set(scans)
    for index in light:
        if not after.isdisjoint(analysis.sources[index]):
            after.add(index)
    for index in reversed(light):
        if any(reader in before for reader, _ in analysis.readers[index]):
            before.add(index)
    return frozenset(after & before)
