"""What to tell a user whose plan a launcher cannot express: why, and the command that plans for it."""

import re
import shlex

from shardplan.cluster import load_cluster
from shardplan.launchers.architecture import Architecture
from shardplan.launchers.launcher import Launcher, features_of
from shardplan.launchers.registry import LAUNCHERS
from shardplan.plans.plan import Plan
from shardplan.plans.reading import options_of


def refusal_text(plan: Plan, model: Architecture, launcher: Launcher, reason: str, others: list[str]) -> str:
    """`others` are the launchers that take the plan as it is."""

    def suits(each: Launcher) -> bool:
        return not any(each.model_limits(model, plan.workload.seq)) and (
            "--lora" in each.features or not model.lora
        )

    able = list(filter(suits, LAUNCHERS.values()))
    chosen = launcher if launcher in able else able[0]
    way = "Plan for it" if chosen is launcher else f"The model suits {', '.join(each.name for each in able)}"
    if others:
        way = f"As it is, it exports to {', '.join(others)}. {way.replace('for it', f'for {launcher.name}')}"
    return f"{launcher} cannot express this plan: {reason}. {way}:\n  {planning_command(plan, model, chosen)}"


def planning_command(plan: Plan, model: Architecture, launcher: Launcher) -> str:
    """With the plan's workload, less what the launcher lacks. A plan keeps no paths, so a file is MODEL or CLUSTER."""
    options, name = options_of(plan), plan.workload.model
    cluster = load_cluster(plan.cluster, allow_files=False).spelling or "CLUSTER"
    words = ["shardplan", "plan", name if re.fullmatch(r"\w[\w./:+-]*", name, re.ASCII) else "MODEL"]
    words += ["--cluster", cluster, "--batch", str(plan.workload.batch)]
    if plan.workload.seq:
        words += ["--seq", str(plan.workload.seq)]
    for key, known in (
        ("precision", launcher.precisions),
        ("optimizer", launcher.optimizers),
        ("recompute", launcher.recomputes),
    ):
        if plan.options.get(key) in known:
            words += [f"--{key}", plan.options[key]]
    for flag, spelled in features_of(model, options).items():
        words += spelled if flag in launcher.features else []
    if options.padded:
        words.append("--padded")
    if options.memory_limit:
        words += ["--memory-limit", f"{options.memory_limit}B"]
    return shlex.join([*words, "--for", launcher.name, "-o", f"plan-{launcher.name}.json"])
