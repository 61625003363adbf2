"""The bodies that ask for plans, and their way to a Request. No name in one is a path, a URL or code."""

import json
import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, ValidationInfo, model_validator

from shardplan.cluster import Cluster, load_cluster
from shardplan.errors import InputError
from shardplan.frontend.models import Config, from_config, preset
from shardplan.graph.graph import Graph
from shardplan.request import Request
from shardplan.sharding.options import Options
from shardplan_workers.kinds.allowed import check_config, check_config_length, checked_graph
from shardplan_workers.kinds.batch_jobs import Row
from shardplan_workers.settings import Settings
from shardplan_workers.store import named_records as names
from shardplan_workers.store.job_store import Store

Text = Annotated[str, Field(max_length=200)]
ModelSpec = Annotated[
    Text | dict[str, Any],
    Field(
        description='A preset, {"config": {...}} with an optional "name", or {"graph": {...}}',
        examples=["gpt2"],
    ),
]
ClusterSpec = Annotated[
    Text | dict[str, Any],
    Field(description="A name, saved:NAME, or a cluster file's content", examples=["h100:8x8"]),
]
_NODES_PER_ROW = 20
"""A batch's graphs may hold this many times `max_nodes`, summed over its rows."""
_BYTES_PER_NODE = 1000
"""Several times what a captured graph takes."""
_GLOBS_PER_ROW = 100
"""A batch's rows may hold this many times `max_batch_globs`."""
_LONGEST = {"freeze": 1 << 20, "pins": 1 << 20, "lora": 1 << 18}
_LONGEST_CLUSTER = 32 << 10
_USUAL_LONGEST, _MOST_ITEMS = 1 << 10, 10_000
"""The characters of an option's value, and the entries of one that is a list."""


class OptionsRequest(Options):
    @model_validator(mode="before")
    @classmethod
    def _short(cls, given: Any) -> Any:
        """Refuses huge values before the slow work of reading them."""
        for name, value in given.items() if isinstance(given, dict) else ():
            if name not in Options.model_fields or not isinstance(value, str | list | tuple | dict):
                continue
            if not isinstance(value, str) and len(value) > _MOST_ITEMS:
                raise ValueError(f"{name} has {len(value):,} entries, and the limit is {_MOST_ITEMS:,}")
            if len(str(value)) > (most := _LONGEST.get(name, _USUAL_LONGEST)):
                raise ValueError(f"{name} is longer than the limit of {most:,} characters")
        return given

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


class PlanRequest(OptionsRequest):
    model: ModelSpec
    cluster: ClusterSpec


class RowRequest(OptionsRequest):
    model: ModelSpec | None = None
    cluster: ClusterSpec | None = None
    label: Text | None = Field(None, description="Comes back with the result")
    estimate: StrictBool = Field(False, description="Price the recipe, as /v1/estimates does")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set and value is not None}


class BatchRequest(BaseModel, extra="forbid"):
    """Either `requests`, or every combination of `models`, `clusters` and `options`."""

    requests: list[RowRequest] = []
    models: list[ModelSpec] = []
    clusters: list[ClusterSpec] = []
    options: Annotated[
        list[RowRequest],
        BeforeValidator(
            lambda given: [given] if isinstance(given, dict) else given,
            json_schema_input_type=list[RowRequest] | RowRequest,
        ),
    ] = []
    defaults: RowRequest | None = Field(None, description="For whatever a row leaves out")

    @model_validator(mode="before")
    @classmethod
    def _counted(cls, given: Any, info: ValidationInfo) -> Any:
        """A bare list is `requests`. With Settings as the context, too many rows are refused before any is read."""
        given = {"requests": given} if isinstance(given, list) else given
        if isinstance(given, dict) and isinstance(info.context, Settings):
            rows = max((len(value) for value in given.values() if isinstance(value, list)), default=0)
            info.context.check("max_batch_rows", rows, f"The batch has {rows:,} rows")
        return given

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.requests) == bool(self.models or self.clusters or self.options):
            raise ValueError("give either requests, or models, clusters and options")
        for name, listed in (("model", self.models), ("cluster", self.clusters)):
            if listed and any(name in row.given() for row in self.options):
                raise ValueError(f"options cannot give a {name} beside the list of {name}s")
        return self

    @property
    def size(self) -> int:
        return math.prod(len(each) or 1 for each in (self.requests, self.models, self.clusters, self.options))

    def rows(self) -> Iterator[dict[str, Any]]:
        defaults = self.defaults.given() if self.defaults else {}
        models = [{"model": model} for model in self.models] or [{}]
        clusters = [{"cluster": cluster} for cluster in self.clusters] or [{}]
        others = [row.given() for row in self.requests or self.options] or [{}]
        for model, cluster, other in product(models, clusters, others):
            replaced = ("batch", "batch_tokens") if other.keys() & {"batch", "batch_tokens"} else ()
            yield {key: v for key, v in defaults.items() if key not in replaced} | model | cluster | other


class Checker:
    """With `trusted`, graphs are the user's own, on the user's machine, and may hold any operator."""

    def __init__(self, store: Store, *, trusted: bool = False) -> None:
        self.store, self.settings, self.trusted = store, store.settings, trusted
        self._models: dict[object, tuple[Any, Graph | Config | str]] = {}

    def request(self, fields: dict[str, Any], *, estimate: bool) -> Request:
        options = Options.read({name: fields[name] for name in Options.model_fields if name in fields})
        if seconds := options.time_limit:
            self.settings.check("max_job_seconds", seconds, f"time_limit: it is {seconds:g} s")
        return Request(self._model(fields["model"]), self.cluster(fields["cluster"]), options, estimate)

    def entries(self, batch: BatchRequest) -> list[tuple[Row, Request | None]]:
        """A row that cannot be planned does not stop the others; its result says why."""
        self.settings.check("max_batch_rows", batch.size, f"The batch has {batch.size:,} rows")
        self._check_repeats(batch)
        entries: list[tuple[Row, Request | None]] = []
        nodes = 0
        for number, fields in enumerate(batch.rows(), 1):
            if missing := next((key for key in ("model", "cluster") if key not in fields), None):
                raise InputError(f"Row {number} has no {missing}. Give it one, or put one in defaults.")
            shown = {key: value for key, value in fields.items() if key not in ("model", "cluster", "label")}
            specs = fields["model"], fields["cluster"]
            model, cluster = (spec if isinstance(spec, str) else "" for spec in specs)
            row, request = Row(label=fields.get("label"), model=model, cluster=cluster, options=shown), None
            try:
                request = self.request(fields, estimate=fields.get("estimate", False))
                row.model, row.cluster = request.model.name, cluster or request.cluster.name
                nodes += len(request.model.nodes) if isinstance(request.model, Graph) else 0
            except InputError as error:
                row.state, row.detail = "failed", str(error)
            if nodes > (most := _NODES_PER_ROW * self.settings.max_nodes):
                raise InputError(
                    f"The graphs of rows 1 to {number} hold over {most:,} nodes. Split the batch."
                )
            entries.append((row, request))
        return entries

    def _check_repeats(self, batch: BatchRequest) -> None:
        """What rows share is sent once, but is checked, hashed and stored for each of them."""
        sizes: dict[int, int] = {}
        total_bytes = total_globs = 0
        for number, fields in enumerate(batch.rows(), 1):
            globs = sum(len(fields.get(key, ())) for key in ("freeze", "pins"))
            globs += fields.get("lora", "").count("+")
            what = f"Row {number} has {globs:,} globs and names in freeze, pins and lora"
            self.settings.check("max_batch_globs", globs, what)
            total_globs += globs
            if total_globs > (most := _GLOBS_PER_ROW * self.settings.max_batch_globs):
                raise InputError(f"Rows 1 to {number} hold over {most:,} globs and names. Split the batch.")
            for value in fields.values():
                if id(value) not in sizes:
                    sizes[id(value)] = _bytes_besides_nodes(value)
                total_bytes += sizes[id(value)]
            what = f"With what they share, rows 1 to {number} hold {total_bytes:,} bytes"
            self.settings.check("max_body_bytes", total_bytes, what)

    def cluster(self, spec: str | dict[str, Any]) -> Cluster:
        if isinstance(spec, str) and spec.startswith(names.SAVED):
            name = spec.removeprefix(names.SAVED)
            is_name = re.fullmatch(names.NAME_PATTERN, name)
            saved = names.find(self.store, "clusters", name) if is_name else None
            if saved is None or saved.cluster is None:
                raise InputError(f"cluster: none is saved as '{name}'. GET /v1/names/clusters lists them.")
            spec = saved.cluster
        elif len(str(spec)) > _LONGEST_CLUSTER:
            raise InputError(f"cluster: it is longer than the limit of {_LONGEST_CLUSTER:,} characters.")
        try:
            cluster = load_cluster(spec, allow_files=False)
        except InputError as error:
            raise InputError(f"cluster: {error}") from error
        self.settings.check("max_devices", cluster.devices, f"cluster: it has {cluster.devices:,} devices")
        return cluster

    def _model(self, spec: str | dict[str, Any]) -> Graph | Config:
        """The rows of a batch share one model, which is read or refused once."""
        if (key := spec if isinstance(spec, str) else id(spec)) not in self._models:
            try:
                self._models[key] = (spec, self._read_model(spec))
            except InputError as error:
                self._models[key] = (spec, str(error))
            except OverflowError:
                self._models[key] = (spec, "It holds a number too large to be a size. Check its sizes.")
        if isinstance(model := self._models[key][1], str):
            raise InputError(f"model: {model}")
        return model

    def _read_model(self, spec: str | dict[str, Any]) -> Graph | Config:
        if isinstance(spec, str):
            config = preset(spec, 'or {"config": {...}} or {"graph": {...}}')
        elif spec.keys() == {"graph"}:
            graph = spec["graph"]
            return Graph.from_dict(graph) if self.trusted else checked_graph(graph, self.settings)
        elif spec.keys() - {"name"} == {"config"} and isinstance(name := spec.get("name", ""), str):
            check_config_length(spec["config"], self.settings)
            config = from_config(spec["config"], name[:200])
        else:
            raise InputError('It must be a preset\'s name, {"config": {...}} or {"graph": {...}}.')
        check_config(config.settings, self.settings)
        return config


def _bytes_besides_nodes(value: Any) -> int:
    """A graph's nodes have a limit of their own."""
    graph = value.get("graph") if isinstance(value, dict) else None
    nodes = graph.get("nodes") if isinstance(graph, dict) else None
    return max(len(json.dumps(value)) - _BYTES_PER_NODE * (len(nodes) if isinstance(nodes, list) else 0), 0)
