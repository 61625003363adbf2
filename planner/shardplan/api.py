"""The public functions. Those that need torch import it when called."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardplan.cluster import load_cluster
from shardplan.cluster.loading import ClusterSpec
from shardplan.errors import InputError
from shardplan.frontend.models import Config, Model, find_model
from shardplan.graph.graph import Graph
from shardplan.plans.plan import Plan
from shardplan.request import Request, check_options
from shardplan.sharding.options import Options
from shardplan.sharding.workload import make_workload

if TYPE_CHECKING:
    import torch


def capture(model: "torch.nn.Module", example_inputs: Any) -> Graph:
    """The graph of a model whose forward gives the loss. Its weights may be on the meta device.

    `example_inputs` is a tuple or a dict of the model's arguments. The model is left as it was.
    """
    from shardplan.frontend.recording.discovery import capture_any

    return capture_any(model, example_inputs)


def plan(model: Model, cluster: ClusterSpec, **options: Any) -> Plan:
    """The fastest sharding that fits. Raises NoFitError if there is none.

    `model` is a Graph, a Hugging Face config as a dict, or a MODEL of the command line. The options are the
    command line's in snake_case, such as batch, seq, mesh, recipe and memory_limit; `--for` is launcher and
    `--pin` is pins. Ctrl-C ends the search and returns the best plan so far, with `solver.interrupted` set.
    """
    return make_request(model, cluster, options).run()


def estimate(model: Model, cluster: ClusterSpec, **options: Any) -> Plan:
    """The plan of one `recipe`, whether or not it fits. Takes the options of `plan`."""
    return make_request(model, cluster, options, estimate=True).run()


def make_request(
    model: Model, cluster: ClusterSpec, options: Mapping[str, Any], *, estimate: bool = False
) -> Request:
    """The model comes last, since tracing it takes longest."""
    if cluster is None:
        raise InputError("Give a cluster, such as 'h100:8x8'.")
    hardware, settings = load_cluster(cluster), Options.read(options)
    check_options(hardware, settings, estimate)
    return Request(find_model(model), hardware, settings, estimate)


def graph_of(model: Model, **sizes_given: Any) -> Graph:
    """The graph of any MODEL, with this `batch`, `seq` and fields of a `Sample` as its example."""
    options = Options.read(sizes_given)
    found = find_model(model)
    graph = found.graph(options.seq, options.sample) if isinstance(found, Config) else found
    workload = make_workload(graph, options)  # refuses sizes that the graph cannot take
    if "batch" not in graph.symbols and workload.batch != workload.analysis.example_batch:
        raise InputError(
            f"{graph.name} is fixed to a batch of {workload.analysis.example_batch}; give --batch when planning."
        )
    graph.check_sizes(sizes := workload.sizes(workload.batch))
    return replace(graph, symbols=sizes)
