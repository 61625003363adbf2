"""One step of each tiny model on two ranks, beside plain PyTorch."""

import copy
import faulthandler
import json
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import shardplan
from benchmarks.families.tiny import BATCH, tiny
from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.huggingface.media.sample_media import sample_media
from shardplan.frontend.noise import FixedNoise
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.analysis.slot_dims import slot_symbols
from shardplan.runtime import run_on_ranks
from shardplan.runtime.local_ranks import RankError
from tests.training.oracle import assert_gradients_match, recipe_plan

TIMEOUT = 240
"""Seconds for one class."""


def prepared(name):
    """The tiny model and its plan, or else the outcome."""
    try:
        found = tiny(name)
    except Exception as error:
        return "not tiny", describe_failure(error)
    try:
        graph = capture_config(found.settings, name, found.build()[1]["labels"].shape[1], found.sample)
        return found, recipe_plan(graph, "shard=2", batch=BATCH, precision="fp32", recompute="none")
    except shardplan.ShardplanError as error:
        return "refused", str(error)
    except Exception:
        return "crashed", last_lines(traceback.format_exc())


def last_lines(text):
    return " ".join(
        line for line in text.splitlines() if line.strip(" ^~") and not line.startswith("Then: ")
    )[-400:]


def outcome(name):
    shared = [prepared(name) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(shared)
    found, plan = shared[0]
    if isinstance(found, str):
        return shared[0]
    model, inputs = found.build()
    plain = copy.deepcopy(model)
    with FixedNoise():
        (expected := plain(**copy.deepcopy(inputs)).loss).backward()
    try:
        shardplan.parallelize(model, plan)
        with FixedNoise():
            loss = shardplan.accumulate(model, inputs)
    except shardplan.ShardplanError as error:
        return "refused", str(error)
    try:
        torch.testing.assert_close(loss, expected.detach(), atol=1e-5, rtol=1e-4)
        assert_gradients_match(model, plain, 1e-3)
    except AssertionError as error:
        return "wrong", str(error)
    live = model._runner.live
    if live.engine is None:
        return "right, eagerly", str(live.obstacle)
    opaque = sorted({node.module for node in live.engine.graph.nodes if node.kind == "opaque"})
    if opaque:
        return "right, with opaque parts", " ".join(opaque)
    graphs = live.engine.graph, shardplan.Graph.from_dict(plan.graph)
    if sample_media(plain, found.sample).tokens and not all(map(slot_symbols, graphs)):
        return "right, without slots", " and ".join(str(graph.symbols) for graph in graphs)
    return "right", ""


def note_outcomes(names, log):
    """Runs on each rank. Rank 0 writes each outcome at once, so that a crash loses no other."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for name in names:
        faulthandler.dump_traceback_later(TIMEOUT, exit=True)
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, outcome(name))
        verdict, detail = next((each for each in by_rank if each[0] == "wrong"), by_rank[0])
        if dist.get_rank() == 0:
            report(name, verdict, detail, log)
    faulthandler.cancel_dump_traceback_later()


def report(name, verdict, detail, log):
    print(f"{name}: {verdict}", " ".join(detail.split())[:400], flush=True)
    with log.open("a") as file:
        print(json.dumps([name, verdict]), file=file)


def verdicts(names):
    """Each class's verdict. The ranks start again only after a crash."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "outcomes")).touch()
        while left := [name for name in names if name not in found]:
            try:
                run_on_ranks(note_outcomes, 2, left, log, timeout=TIMEOUT * len(left), preload=["tests.warm"])
            except RankError as error:
                report(names[len(log.read_text().splitlines())], "crashed", last_lines(str(error)), log)
            found = dict(map(json.loads, log.read_text().splitlines()))
    return found
