"""Batch files in YAML, JSON, JSON Lines or CSV, to the body of `POST /v1/batches`."""

import csv
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from shardplan.errors import InputError
from shardplan.inputs.documents import parse_json, read_text
from shardplan.inputs.yaml_text import parse_yaml
from shardplan.sharding.options import Options, option_hint
from shardplan_service.client import cluster_spec, model_spec
from shardplan_service.forms import BatchRequest, RowRequest

MAX_FILE_BYTES = 32 << 20

_FIELDS = tuple(RowRequest.model_fields)
_ALIASES = {"pin": "pins", "batch_size": "batch", "seq_len": "seq", "microbatch": "micro_batch"}
_SEARCHED_FLAGS = {"fused_loss", "mtp"}
"""Left out, or as `auto`, they are the planner's to choose."""
_FLAGS = {
    name for name, field in RowRequest.model_fields.items() if field.annotation is bool
} | _SEARCHED_FLAGS
_TRUE, _FALSE = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")
_NUMBERS = {"batch", "batch_tokens", "seq", "micro_batch", "stages", "interleave", "imbalance", "time_limit"}
_NUMBERS |= {"document_length", "images", "audio_seconds"}


def read_batch_file(path: Path, check_input: Callable[[str], None] = lambda _: None) -> dict[str, Any]:
    """Models and clusters that are files are read here; one beside the batch file comes first.

    `check_input` gets the name of each before it is read.
    """
    text, reader = read_text(path, MAX_FILE_BYTES), _BatchReader(path, check_input)
    form = _form_of(path, text)
    if form in ("csv", "lines"):
        placed = _table_rows(text, path) if form == "csv" else _json_lines(text, path)
        return reader.listed([reader.row(row, f"Line {line} of {path}") for line, row in placed])
    subject = f"The batch file {path}"
    return reader.document(parse_json(text, subject) if form == "json" else parse_yaml(text, subject))


def _form_of(path: Path, text: str) -> str:
    suffix, start = path.suffix.lower(), re.sub(r"^(?:\s+|#.*|//.*)++", "", text)
    if suffix in (".yaml", ".yml"):
        return "yaml"
    if suffix in (".csv", ".tsv"):
        return "csv"
    if start.startswith("["):
        return "json"
    if start.startswith("{") or suffix in (".jsonl", ".ndjson"):
        on_one_line = re.search(r"^\s*\{.*\},?\s*$", start.partition("\n")[0])
        is_batch = re.match(r'\{\s*"(requests|models|clusters|options|defaults)"', start)
        return "lines" if on_one_line and not is_batch else "json"
    return "yaml" if re.match(r"-|\w+:(\s|$)", start) else "csv"


def _json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            yield number, parse_json(line.strip().rstrip(","), f"The row on line {number} of {path}")


def _table_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The header is the first line with a `model` and a `cluster` column; titles may stand above it."""
    lines = text.split("\n")
    start, delimiter = _header(lines, path)
    records = _records(lines, start, delimiter, path)
    _, header = next(records)
    for line, cells in records:
        if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cell and not name for name, cell in zip_longest(header, cells)):
            raise InputError(
                f"Line {line} of {path} has a value under no column name. "
                f"Name its column, or put quotes round a value with '{delimiter}' in it."
            )
        if line == len(lines) and len(cells) < len(header):
            raise InputError(f"Line {line} of {path} is cut off: it has {len(cells)} of {len(header)} cells.")
        yield line, _keyed(zip(header, cells, strict=False), _FIELDS, f"The header of {path}")


def _records(lines: list[str], start: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the number of its first line."""
    lines = [f"{line}\n" for line in lines]
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    table = reader(lines[start:], strict=False)  # strict would refuse a space after a closing quote
    first = start
    try:
        for cells in table:
            spanned = lines[first : start + table.line_num]
            if any("\n" in cell for cell in cells):
                next(reader(spanned, strict=True))
                # A second stray quote closes the first, and then whole rows have gone into one cell.
                if sum(line.count(delimiter) >= max(len(cells) - 1, 1) for line in spanned) > 1:
                    raise csv.Error
            yield first + 1, [cell.strip() for cell in cells]
            first += len(spanned)
    except csv.Error:
        raise InputError(
            f"Line {first + 1} of {path} opens a quote that is not closed in its row, or has a cell of over "
            f"{csv.field_size_limit():,} characters. Close the quote, or keep the cell to one line."
        ) from None


def _header(lines: list[str], path: Path) -> tuple[int, str]:
    for number, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            if {"model", "cluster"} <= {_word(cell.strip().strip('"')) for cell in line.split(delimiter)}:
                return number, delimiter
    raise InputError(
        f"{path} has no header line with the columns model and cluster. Add one, such as model,cluster,batch."
    )


def _word(key: Any) -> str:
    word = re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()).strip("_")
    return _ALIASES.get(word, word)


def _keyed(pairs: Any, known: Collection[str], place: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for given, value in pairs:
        if not given or str(given).startswith("#"):  # a column of notes
            continue
        if (key := _word(given)) not in known:
            raise InputError(
                f"{place} has the unknown field '{given}'.{option_hint(key, known)} "
                f"The fields are {', '.join(known)}; start the name with # to have it ignored."
            )
        if key in found:
            raise InputError(f"{place} gives '{key}' twice. Remove one.")
        found[key] = value.strip() if isinstance(value, str) else value
    return {key: value for key, value in found.items() if value not in (None, "")}


class _BatchReader:
    def __init__(self, path: Path, check_input: Callable[[str], None]) -> None:
        self.path, self._check_input = path, check_input
        self._named = cache(self._resolved)  # a model in many rows is captured once

    def document(self, document: Any) -> dict[str, Any]:
        if isinstance(document, list):
            document = {"requests": document}
        if not isinstance(document, dict):
            raise InputError(f"{self.path} must hold a list of requests, or models, clusters and options.")
        body = _keyed(document.items(), BatchRequest.model_fields, str(self.path))
        for key, value in body.items():
            items = value if isinstance(value, list) else [value]
            placed = [(item, f"Entry {n} of {key} in {self.path}") for n, item in enumerate(items, 1)]
            if key in ("models", "clusters"):
                body[key] = [self.row({key[:-1]: item}, at).get(key[:-1]) for item, at in placed]
            elif key == "defaults":
                body[key] = self.row(value, f"The defaults of {self.path}")
            else:
                body[key] = [self.row(item or {}, at) for item, at in placed]
        return body

    def listed(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        if not rows:
            raise InputError(f"{self.path} has no rows. Add one under the header.")
        if all("model" in row and row["model"] is rows[0]["model"] for row in rows):  # a graph travels once
            rest = [{key: value for key, value in row.items() if key != "model"} for row in rows]
            return {"defaults": {"model": rows[0]["model"]}, "requests": rest}
        return {"requests": rows}

    def row(self, given: Any, place: str) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise InputError(f"{place} must be fields with their values, such as batch: 64.")
        try:
            fields = _keyed(given.items(), _FIELDS, "It")
            row = {key: self._value(key, value) for key, value in fields.items()}
            options = Options.read({key: value for key, value in row.items() if key in Options.model_fields})
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        if "batch" in row and options.batch is None:
            row["batch_tokens"] = row.pop("batch")
        return row | {key: getattr(options, key) for key in row if key in _NUMBERS}

    def _value(self, key: str, value: Any) -> Any:
        if key in ("model", "cluster"):
            return self._named(key, value) if isinstance(value, str) else self._resolved(key, value)
        if key in _SEARCHED_FLAGS and str(value).lower() == "auto":
            return None
        if key in _FLAGS:
            if str(value).lower() not in _TRUE + _FALSE:
                choices = "true, false or auto" if key in _SEARCHED_FLAGS else "true or false"
                raise InputError(f"'{key}' must be {choices}, not '{str(value)[:60]}'.")
            return str(value).lower() in _TRUE
        if key in ("freeze", "pins") and isinstance(value, str):
            return re.split(r"[;\s]+", value)
        return str(value) if key == "label" else value

    def _resolved(self, key: str, value: Any) -> Any:
        if isinstance(value, str):
            beside, is_path = str(self.path.parent / value), re.search(r"\.(json|ya?ml|py:\w+)$|/", value)
            if is_path and os.path.exists(re.sub(r"(?<=\.py):\w+$", "", beside)):
                value = beside
            self._check_input(value)
        return model_spec(value) if key == "model" else cluster_spec(value)
