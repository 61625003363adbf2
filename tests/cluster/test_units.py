import pytest

from shardplan.errors import InputError
from shardplan.inputs.shapes import parse_shape
from shardplan.inputs.units import (
    format_bytes,
    format_seconds,
    parse_bandwidth,
    parse_bytes,
    parse_flops,
    parse_seconds,
)

SPELLINGS = [
    (
        parse_bytes,
        80 * 2**30,
        ["80 GiB", "80gib", "80 GIB", "80Gi", "81,920.0 MiB", "80\u00a0GiB", "80 gibibytes"],
    ),
    (parse_bytes, 10**9, ["1 GB", "1gb", "1e9", 1e9, "1,000 MB", "1_000 MB", "1 000 MB", "1,000,000,000"]),
    (
        parse_bandwidth,
        50e9,
        ["400 Gb/s", "400Gbps", "400 gbps", "400 Gbit/s", "50 GB/s", "50 GBps", "0,05 TB/s"],
    ),
    (parse_seconds, 5e-6, ["5 us", "5µs", "5 μs", "0.005 ms", "5e-6", "5 microseconds", "5 US", 5e-6]),
    (parse_flops, 989e12, ["989 TFLOP/s", "989 tflops", "0.989 PFLOPS", "9.89E+14", "989 teraflops"]),
]


@pytest.mark.parametrize(("read", "value", "spellings"), SPELLINGS)
def test_spellings_of_one_quantity(read, value, spellings):
    assert [read(text, "it") for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (parse_bandwidth, "400 gb/s", "bytes or bits"),
        (parse_bandwidth, "400 GB/S", "bytes or bits"),
        (parse_bandwidth, "3,350 GB/s", "3350 or 3.350"),
        (parse_bandwidth, "450 GB", "not a unit"),
        (parse_bytes, "80G", "GiB"),
        (parse_bytes, "-1 GB", "negative"),
        (parse_bytes, "1.2.3 GB", "separators"),
        (parse_bytes, "1e999", "too large"),
        (parse_bytes, True, "one number"),
        (parse_seconds, float("nan"), "not a number"),
    ],
)
def test_a_doubtful_spelling_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, "the field")


def test_formats():
    assert [format_bytes(n) for n in (0, 1023, 1536, 131 * 2**30)] == ["0 B", "1023 B", "1.5 KiB", "131 GiB"]
    assert [format_seconds(s) for s in (0, 5e-6, 0.01423, 0.99999)] == ["0 s", "5 µs", "14.2 ms", "1 s"]


def test_shapes():
    for written in ("2x8", "2 X 8", "2×8", "(2, 8)", [2, 8], "2*8"):
        assert parse_shape(written, "the mesh") == (2, 8)
    assert parse_shape("1,024x2", "it") == (1024, 2)
    assert parse_shape("scalar", "it", least=0) == ()
    for wrong in ("", "2x", "2x0", "2x-1", "2.5", "1,024", [2, True], [2.5], None):
        with pytest.raises(InputError, match="the mesh"):
            parse_shape(wrong, "the mesh")
