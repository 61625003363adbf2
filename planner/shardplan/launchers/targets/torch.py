"""PyTorch: a plain script of `init_device_mesh`, `parallelize_module` and `fully_shard`.

These cannot cut a model, spread its experts or skip the scores between packed documents, so such a plan gets a script
that runs it with shardplan's runtime.
"""

import json
from collections.abc import Iterator

from shardplan.graph.passes.packing import document_length_of
from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Launcher
from shardplan.launchers.script_templates import NO_CHECKPOINTS, SAVES_AT_END, training_script
from shardplan.version import __version__


class Torch(Launcher):
    name = package = "torch"
    version = "2.13.0"
    parallelisms = ("tp", "sp")
    optimizers = ("adamw", "sgd")
    features = ("--lora", "--freeze", "--attention unfused", "--compile", "--document-length")
    recomputes = ("none", "selective", "full", "blocks")

    def runs_plan_itself(self, job: TrainingJob) -> bool:
        return job.launch.needs_runtime

    def limits(self, job: TrainingJob) -> Iterator[str]:
        if job.model.has_scalar_weight:
            yield "fully_shard takes no parameter without dimensions"
        if job.options.attention == "unfused" and not job.model.config:
            yield "the script chooses the attention kernel only for Hugging Face models"

    def notes(self, job: TrainingJob) -> Iterator[str]:
        if self.runs_plan_itself(job):
            yield f"train.py runs plan.json with shardplan {__version__}, which every node needs."
            if document_length_of(job.model.graph):
                yield "In --data, a document ends with the config's eos_token_id, and sees no other document."
            yield SAVES_AT_END
            yield "It keeps no checkpoints unless you give it --checkpoints FOLDER, which all nodes must share."
        else:
            yield f"{NO_CHECKPOINTS}. The weights are for torch.distributed.checkpoint.load, and not for --model."

    def files(self, job: TrainingJob) -> dict[str, str]:
        recipe, model, optimizer = job.recipe, job.model, job.options.optimizer
        if self.runs_plan_itself(job):
            assert job.plan is not None
            own = {"optimizer": optimizer, "document_length": document_length_of(model.graph)}
            script = training_script("runtime", job, own, version=self.version)
            return {"train.py": script, "plan.json": json.dumps(job.plan.to_dict())}
        has_own_head = model.is_llama_like and model.decoder is not None and not model.decoder.tied
        settings = {
            "mesh": {"replicate": recipe.replicate, "shard": recipe.shard, "tp": recipe.tp},
            "sequence_parallel": job.sequence_parallel,
            "zero": recipe.zero,
            "micro_batch": job.micro_batch,
            "passes": job.micro_batches,
            "recomputed_layers": job.recomputed_blocks,
            "selective": job.recompute == "selective",
            "compile": job.options.compile,
            "optimizer": optimizer,
            "layers": list(model.layers),
            "other_units": ["model.embed_tokens", "lm_head"] if has_own_head else [],
        }
        return {"train.py": training_script("torch", job, settings, version=self.version)}
