"""Small requests that would take much work, with the words of their refusals. benchmarks/service.py times them."""

import gzip
import json

from tests.models import llama_config, mlp_document

ONE = {"model": "gpt2", "cluster": "h100:8"}
HEADERS = {"content-type": "application/json", "content-encoding": "gzip"}
GLOBS = [f"*.{number}.*" for number in range(1000)]
LABELS = {"id2label": {str(number): f"label {number}" for number in range(20_000)}}


def config(**changes):
    return ONE | {"model": {"config": llama_config(2) | changes}}


def sweep(rows=2000, **defaults):
    return {"defaults": ONE | defaults, "requests": [{"batch": 8 * (n + 1)} for n in range(rows)]}


COSTLY = {
    "200,000 empty rows": ("batches", lambda: [{}] * 200_000, "200,000 rows.*MAX_BATCH_ROWS"),
    "200,000 options": ("batches", lambda: {"options": [{}] * 200_000}, "MAX_BATCH_ROWS"),
    "5 million empty rows": ("batches", lambda: [{}] * 5_000_000, "200 times its size"),
    "a billion combinations": (
        "batches",
        lambda: {"models": ["gpt2"] * 1000, "clusters": ["h100:8"] * 1000, "options": [{}] * 1000},
        "MAX_BATCH_ROWS",
    ),
    "1,000 globs in defaults": ("batches", lambda: sweep(freeze=GLOBS), "MAX_BATCH_GLOBS"),
    "1,000 pins in defaults": ("batches", lambda: sweep(pins=dict.fromkeys(GLOBS, "R")), "MAX_BATCH_GLOBS"),
    "400 globs in every row": ("batches", lambda: sweep(freeze=GLOBS[:400]), "over 50,000 globs"),
    "a long glob in defaults": ("batches", lambda: sweep(freeze="*a" * 100_000), "MAX_BODY_BYTES"),
    "many labels in defaults": ("batches", lambda: sweep(**config(**LABELS)), "MAX_BODY_BYTES"),
    "a long text in a shared graph": (
        "batches",
        lambda: sweep(model={"graph": mlp_document() | {"warnings": ["a" * 900_000]}}),
        "MAX_BODY_BYTES",
    ),
    "a long list as a label": ("plans", lambda: config(id2label={"0": [0] * 300_000}), "over 20,000 values"),
    "a million labels": ("plans", lambda: config(num_labels=10**6), "MAX_LABELS"),
    "a million labels, as text": (
        "plans",
        lambda: config(text_config={"num_labels": "1,000,000"}),
        "MAX_LABELS",
    ),
    "a million labels in a graph's config": (
        "plans",
        lambda: ONE | {"model": {"graph": mlp_document() | {"origin": config(num_labels=10**6)["model"]}}},
        "MAX_LABELS",
    ),
    "a million experts": ("plans", lambda: config(num_local_experts=10**6), "MAX_PARTS"),
    "a thousand stages of layers": ("plans", lambda: config(depths=[500] * 1000), "MAX_LAYERS"),
    "a long list in a config": ("plans", lambda: config(layer_types=[0] * 300_000), "over 20,000 values"),
    "300,000 globs": ("plans", lambda: ONE | {"freeze": [0] * 300_000}, "freeze has 300,000 entries"),
    "a long recipe": ("plans", lambda: ONE | {"recipe": "tp=1," * 200_000}, "recipe is longer"),
    "200,000 levels": (
        "plans",
        lambda: ONE | {"cluster": {"levels": [{}] * 200_000}},
        "cluster: it is longer",
    ),
}


def zipped(document):
    return gzip.compress(json.dumps(document, separators=(",", ":")).encode())
