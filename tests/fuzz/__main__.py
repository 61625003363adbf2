"""`python -m tests.fuzz [SECONDS [PARSER...]]` fuzzes each parser with atheris. `.ci/fuzz` sets it up.

Without SECONDS, or with 0, each parser gets a fixed number of inputs, and every run tries the same ones: the log has
their checksum. With SECONDS it is a hunt, from a new seed each time.
"""

import multiprocessing
import random
import re
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shardplan", "shardplan_service"]):
    from tests.fuzz.parsers import PARSERS, feed

FINDINGS = Path(__file__).parents[2] / "build" / "fuzz" / "findings"
MOST_SECONDS, MOST_MEGABYTES, LONG = 10, 1024, 100_000
# With libFuzzer's table of comparisons or its entropic schedule, runs from one seed still differ.
REPEATABLE = ["-seed=1", "-use_cmp=0", "-entropic=0"]
TOKEN = re.compile(rb'"[^"]*"|[\w.+-]+|\[[^][]*\]|\{[^{}]*\}')
ODD_VALUES = [
    *rb"""0 -1 1 0.00 1.5 1e999 1e-999 1e30 NaN Infinity null true [] {} [[]] [null] [1,"a"] {"a":1} "" "0" "1e99"
    "\ud800" "\u0000" "1/0" "2**99" 9223372036854775808 inf nan N/A &b *a""".split(),
    b"9" * 400,
    b"9" * 4400,
    "\u0663\u00b2".encode(),
]


def mutated(data, longest, seed):
    """Changing bytes seldom leaves JSON sound, so every second change swaps a whole value instead."""
    chance = random.Random(seed)
    tokens = list(TOKEN.finditer(data, chance.randrange(len(data) + 1)))[:8]
    if not tokens or chance.random() < 0.5:
        return atheris.Mutate(data, longest)
    token = chance.choice(tokens)
    value = chance.choice(chance.choice([ODD_VALUES, TOKEN.findall(data)]))
    return (data[: token.start()] + value + data[token.end() :])[:longest]


def stretched(data):
    """One input in 200, by its checksum, has a piece repeated, so that a quadratic parser runs out of time."""
    rest, lot = divmod(zlib.crc32(data), 200)
    if lot or not data:
        return data
    rest, length = divmod(rest, 8)
    start = rest % len(data)
    piece = data[start : start + 1 + length]
    return data[:start] + piece * (LONG // len(piece)) + data[start:] * (rest % 3 > 0)


def fuzz(name, seconds, corpus):
    _, seeds, runs = PARSERS[name]
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    tried = checksum = 0

    def try_input(data):
        nonlocal tried, checksum
        tried, checksum = tried + 1, zlib.crc32(data, checksum)
        if tried == runs:
            print(f"The first {runs} inputs have the checksum {checksum:08x}.", file=sys.stderr, flush=True)
        feed(name, stretched(data))

    length = [f"-max_total_time={seconds}"] if seconds else [f"-runs={runs}", *REPEATABLE]
    limits = [f"-timeout={MOST_SECONDS}", f"-rss_limit_mb={MOST_MEGABYTES}", "-max_len=8192"]
    flags = ["-reload=0", "-verbosity=0", "-print_final_stats=1", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup(["fuzz", corpus, *length, *limits, *flags], try_input, custom_mutator=mutated)
    atheris.Fuzz()


def main(seconds="0", *names):
    FINDINGS.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names or PARSERS:
        print(f"== {name}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as corpus:  # libFuzzer ends its process, so each parser gets one
            process = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(name, int(seconds), corpus)
            )
            process.start()
            process.join()
        failed += [name] if process.exitcode else []
    if failed:
        sys.exit(f"Faults in {', '.join(failed)}. The inputs are in {FINDINGS}.")


main(*sys.argv[1:])
