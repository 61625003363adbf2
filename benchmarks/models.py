"""Plans every config in FOLDER, and the default config of each of FAMILIES, at full size and from cold caches.

    python -m benchmarks.models FOLDER [NAME ...]

A plan passes if it comes within 60 s, fits, is no slower than its baselines, has a rule for every operator, and holds
every parameter. The count is the one in FOLDER/ORIGINS.md, or else that of the class which the library builds.
"""

import json
import math
import re
import sys
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers

from benchmarks.commands import plan

SECONDS = 60
FAMILIES = """
Qwen2_5_VLForConditionalGeneration Qwen3VLForConditionalGeneration LlavaForConditionalGeneration
Gemma3ForConditionalGeneration Qwen3_5ForConditionalGeneration Qwen2AudioForConditionalGeneration Qwen3NextForCausalLM
NemotronHForCausalLM JambaForCausalLM Mamba2ForCausalLM GptOssForCausalLM DeepseekV4ForCausalLM Llama4ForCausalLM
Llama4ForConditionalGeneration FluxTransformer2DModel SD3Transformer2DModel WanTransformer3DModel
"""


def default_config(name):
    if "Transformer" not in name:
        config = getattr(transformers, name).config_class()
        return json.loads(config.to_json_string(use_diff=False)) | {"architectures": [name]}
    with torch.device("meta"):
        return json.loads(getattr(diffusers, name)().to_json_string())


def library_count(file):
    settings = json.loads(file.read_text())
    with torch.device("meta"):
        if "_class_name" in settings:
            return getattr(diffusers, settings["_class_name"]).from_config(settings).num_parameters()
        kind = getattr(transformers, settings["architectures"][0])
        return kind(kind.config_class.from_json_file(file)).num_parameters()


def judge(file, count):
    cluster = f"h100:{8 if count < 2e10 else 32 if count < 1e11 else 128}x8"
    try:
        run = plan(file, "--cluster", cluster)
    except SystemExit as error:
        return False, str(error)
    found = run.plan
    counted = sum(math.prod(parameter["shape"]) for parameter in found["parameters"].values())
    best = min(
        (baseline["step_seconds"] for baseline in found["baselines"] if baseline["fits"]), default=math.inf
    )
    faults = {
        "too slow": run.seconds > SECONDS,
        "does not fit": not found["fits"],
        f"should have {count:,}": counted != count,
        "behind a baseline": found["step_seconds"] > 1.01 * best,
        "unpriced": any("no sharding rule" in warning for warning in found["warnings"]),
    }
    notes = [*filter(faults.get, faults), *["cut short"] * found["solver"]["timed_out"], found["summary"]]
    figures = f"{run.seconds:5.1f} s ({found['solver']['seconds']:4.1f} searching), MFU {found['mfu']:3.0%}"
    return not any(faults.values()), f"{cluster:11} {counted:>18,} {figures}: {'; '.join(notes)}"


def main(folder, *names):
    transformers.logging.set_verbosity_error()
    listed = dict(re.findall(r"`(\S+)\.json` \| ([\d,]+)", (folder / "ORIGINS.md").read_text()))
    files, failed = {file.stem: file for file in sorted(folder.glob("*.json"))}, False
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or [*files, *FAMILIES.split()]:
            if (file := files.get(name)) is None:
                (file := Path(scratch, f"{name}.json")).write_text(json.dumps(default_config(name)))
            count = int(listed[name].replace(",", "")) if name in listed else library_count(file)
            ok, text = judge(file, count)
            print(f"{'ok  ' if ok else 'FAIL'} {name:36} {text}", flush=True)
            failed |= not ok
    return failed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
