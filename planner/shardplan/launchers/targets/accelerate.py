"""accelerate: the YAML that `accelerate launch` reads."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Departure
from shardplan.launchers.script_templates import as_json
from shardplan.launchers.shell import MASTER_ADDR, MASTER_PORT, NEXT_LINE, NODE_RANK
from shardplan.launchers.targets import transformers
from shardplan.launchers.targets.fsdp import expert_limits, regathering, sequence_limits
from shardplan.launchers.targets.trainer import REDUCE_EACH_MICRO_BATCH, TrainerLauncher, training_arguments


class Accelerate(TrainerLauncher):
    name = package = "accelerate"
    version = "1.16.0"
    parallelisms = ("tp", "cp")

    def limits(self, job: TrainingJob) -> Iterator[str]:
        recipe = job.recipe
        yield from sequence_limits(job)
        yield from expert_limits(job)
        if recipe.cp > 1 and recipe.tp > 1:
            yield "it leaves tensor parallelism to transformers, whose mesh has no axis for cp"
        if recipe.cp > 1 and (not job.model.is_llama_like or job.model.window(job.seq or 0)):
            yield "its context parallelism needs a Llama-like decoder with no sliding window"
        if recipe.cp > 1 and job.options.attention == "unfused":
            yield "its context parallelism needs fused attention"
        if recipe.cp > 1 and recipe.replicate > 1 and recipe.shard == 1:
            yield "it has no context parallelism with replicas alone"
        if recipe.tp > 1:
            yield from transformers.TransformersLauncher().limits(job)

    def departures(self, job: TrainingJob) -> Iterator[Departure]:
        yield from regathering(job, (1, 2))
        if job.stage > 1 and job.recipe.replicate > 1 and job.recipe.tp == 1 and job.micro_batches > 1:
            how = f"in each of the {job.micro_batches} passes, not once a step"
            yield Departure(f"it sums the replicas' gradients {how}", job.names("replicate"))

    def files(self, job: TrainingJob) -> dict[str, str]:
        """Its own FSDP cannot wrap a model that transformers has split, so with tp transformers does both."""
        own_fsdp = job.stage > 0 and job.recipe.tp == 1
        if own_fsdp:
            arguments: dict[str, Any] = dict(REDUCE_EACH_MICRO_BATCH) if job.stage > 1 else {}
            if _fsdp_recomputes(job):
                arguments["activation_checkpointing"] = False
            at_load = "on the CPU" if job.recipe.cp == 1 and not job.model.ties_embed_tokens else "never"
        elif job.recipe.tp > 1:
            arguments, at_load = transformers.load_time_arguments(job), "always"
        else:
            arguments, at_load = {"ddp_find_unused_parameters": False}, "never"
        text = f"# For {self}. The training arguments that go with it:\n"
        for key, value in (training_arguments(job) | arguments).items():
            text += f"#   {key}: {json.dumps(value)}\n"
        text += yaml.safe_dump(_config(job, own_fsdp), sort_keys=False)
        files = {"accelerate.yaml": text} | self.trainer_files(job, arguments, at_load)
        if at_load != "never":
            files["distributed_config.json"] = as_json(transformers.distributed_config(job))
        return files

    def command(self, job: TrainingJob) -> str:
        """`accelerate launch` is torchrun, with the YAML in the environment."""
        where = [f"--machine_rank {NODE_RANK}", f"--main_process_ip {MASTER_ADDR}"] if job.nodes > 1 else []
        first = f'accelerate launch --config_file "$here/accelerate.yaml" --main_process_port {MASTER_PORT}'
        return NEXT_LINE.join([first, *where, '"$here/train.py"'])

    def notes(self, job: TrainingJob) -> Iterator[str]:
        yield from super().notes(job)
        if job.recipe.tp > 1:
            yield "accelerate does not split a model. Load it with distributed_config.json, as train.py does."
        elif job.stage:
            yield self.host_memory_note(job, 1, "the first node")
        else:
            yield self.host_memory_note(job, job.per_node, "each node")


def _fsdp_recomputes(job: TrainingJob) -> bool:
    """FSDP's checkpointing draws new dropout masks in backward, which makes gradients wrong. Trainer's does not."""
    return job.recompute == "full" and not job.model.is_random


def _config(job: TrainingJob, own_fsdp: bool) -> dict[str, Any]:
    recipe = job.recipe
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if own_fsdp else "MULTI_GPU" if recipe.devices > 1 else "NO",
        "mixed_precision": "bf16" if job.options.precision == "bf16-mixed" else "no",
        "num_machines": job.nodes,
        "num_processes": recipe.devices,
        "machine_rank": 0,
        "rdzv_backend": "static",
        "same_network": True,
        "use_cpu": False,
    }
    if own_fsdp:
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": job.stage == 3,
            "fsdp_activation_checkpointing": _fsdp_recomputes(job),
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "FULL_STATE_DICT",  # with any other, Trainer.save_model writes nothing
        }
    if own_fsdp or recipe.tp > 1:
        sizes = {"dp_replicate": recipe.replicate, "dp_shard": recipe.shard, "tp": recipe.tp, "cp": recipe.cp}
        config["parallelism_config"] = {f"parallelism_config_{axis}_size": n for axis, n in sizes.items()}
    if recipe.cp > 1:
        config["parallelism_config"]["parallelism_config_cp_comm_strategy"] = "allgather"
    return config
