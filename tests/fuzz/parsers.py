"""Every parser of our own, as a function of bytes. Each may refuse its input with InputError, and with nothing else."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from shardplan import Graph, InputError, sizing
from shardplan.calibration import Evidence, Log
from shardplan.cluster import load_cluster
from shardplan.frontend.huggingface.configs import clean_config
from shardplan.inputs.documents import parse_json, text_of
from shardplan.inputs.yaml_text import parse_yaml
from shardplan.resharding import Layout
from shardplan.sharding.options import Options
from shardplan.solver.iopddl import read_instance
from shardplan_service import batch_files
from tests.calibration.printed import matrix, nccl_log

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRATCH = tempfile.TemporaryDirectory()
PARSERS = {}
"""For each name, the function, the sound inputs that the fuzzer starts from, and how many it tries in 2 or 3 s."""


def parser(*seeds, runs):
    def register(read):
        PARSERS[read.__name__] = read, [seed.encode() for seed in seeds], runs
        return read

    return register


def file_with(data, name):
    (path := Path(SCRATCH.name, name)).write_bytes(data)
    return path


@parser(
    '{"a": [1, 2.5e3, "x\\"#y", null], "b": {"c": true}}',
    '// top\n[1, /* two */ 2, {"a": 3,},] # end',
    runs=30_000,
)
def json_text(data):
    text = text_of(data, "file")
    value = parse_json(text, "file")
    with suppress(json.JSONDecodeError):
        plain = json.dumps(json.loads(text))
        assert json.dumps(value) == plain
        # After a comment, the same text takes the other way through the parser.
        assert json.dumps(parse_json(f"/**/{text}", "file")) == plain


@parser(
    "device: {preset: h100, memory: 80 GiB, efficiency: {matmul: 70%}}\nlevels:\n"
    "  - &a {name: nodes, size: 8, bandwidth: 400 Gb/s, latency: 15 us, kind: network}\n"
    "  - {<<: *a, name: gpus, efficiency: 0.8}\n",
    "device:\n\tmemory: 1e9\n\tcompute: {fp32: 9 TFLOPS}\n\tmemory_bandwidth: 3,35 TB/s\n"
    "levels: [{size: '2', bandwidth: 1_000 MBps}]",
    runs=10_000,
)
def cluster_file(data):
    document = parse_yaml(text_of(data, "file"), "The file")
    cluster = load_cluster(document, allow_files=False)
    json.dumps(cluster.to_dict(), allow_nan=False)


@parser("h100:8x8", "NVIDIA A100-SXM4-40GB:16", "cpu:(2, 2)", runs=30_000)
def cluster_name(data):
    cluster = load_cluster(text_of(data, "name"), allow_files=False)
    assert load_cluster(cluster.name, allow_files=False) == cluster


@parser(
    *(
        "batch 1,024",
        "batch 4M tokens",
        "batch_tokens 1.5Mi",
        "imbalance 1,5",
        "time_limit 2 min",
        "mesh 8x8",
    ),
    *("recipe shard=8, tp = 2", "lora r=16,alpha=32,targets=q_proj,v_proj", "pins *.weight=S1,R"),
    *("memory_limit 70 GiB", "recompute 12 blocks", "launcher torchtitan==0.4"),
    runs=30_000,
)
def option(data):
    name, _, value = text_of(data, "option").partition(" ")
    options = Options.read({name: value})
    assert Options.read(options.model_dump()) == options


@parser("2T|60d|2.50", "1.4 trillion tokens|8 weeks|$2", runs=50_000)
def sizing_goal(data):
    sizing._Goal(*[*text_of(data, "goal").split("|"), None, None][:3])


@parser("S01,R", "S0,R+sum1", runs=70_000)
def layout(data):
    found = Layout.parse(text_of(data, "layout"), 2, 3)
    assert Layout.parse(str(found), 2, 3) == found


@parser(
    'Title\nmodel,cluster,batch,recipe,compile,label\ngpt2,h100:8,512,"shard=8,tp=8",true,"a\nb"\n',
    "model;cluster;imbalance;freeze\ngpt2;h100:8;1,5;a* b*\n",
    '{"model": "gpt2", "cluster": "h100:8", "mesh": [2, 4], "lora": {"r": 4}, "pins": {"a": "R"}}\n{"seq": 8}\n',
    (EXAMPLES / "sweep.yaml").read_text(),
    runs=5_000,
)
def batch_file(data):
    # A made-up model's name must reach no file, no code and no Hub.
    with mock.patch.object(batch_files._BatchReader, "_resolved", lambda self, key, value: value):
        json.dumps(batch_files.read_batch_file(file_with(data, "batch")))


@parser(
    '{"model_type": "llama", "Hidden_Size": "4,096", "num_attention_heads": 32, "num_key_value_heads": 8.0, '
    '"architectures": "A", "rope_scaling": {"factor": "8e0"}, "limit": [0, Infinity], "hidden_act": "SiLU"}',
    runs=30_000,
)
def config(data):
    json.dumps(clean_config(parse_json(text_of(data, "file"), "config")), allow_nan=False)


@parser(json.dumps(json.loads((EXAMPLES / "mlp.json").read_text())), runs=20_000)
def graph(data):
    found = Graph.from_dict(parse_json(text_of(data, "file"), "graph"))
    json.dumps(found.to_dict(), allow_nan=False)


@parser(
    nccl_log("all_gather", 1, 2, sizes=[1 << 12, 1 << 24]),
    nccl_log("all_reduce", 2, 2, sizes=[1 << 24], root=False),
    matrix(4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS", cards=2),
    runs=8_000,
)
def calibration_log(data):
    Evidence([Log("log", text_of(data, "log"))])


@parser(
    '{"problem": {"name": "a", "nodes": {"intervals": [[0, 2], [1, 3]], "costs": [[1, 2], [3]], '
    '"usages": [[1, 2], [3]]}, "edges": {"nodes": [[0, 1]], "costs": [[4, 5]]}, "usage_limit": 9}}',
    runs=7_000,
)
def iopddl(data):
    read_instance(file_with(data, "problem"))


def feed(name, data):
    with suppress(InputError):
        PARSERS[name][0](data)
