"""A plan's page with all that a server would be asked for already in it."""

import math
import re
from collections import defaultdict
from typing import Any

from shardplan.launchers import exports_of
from shardplan.plans.plan import Plan
from shardplan.plans.reading import Reading
from shardplan.reports.explain import explain
from shardplan.reports.replay import replay
from shardplan.search.progress import Progress, Update, silent
from shardplan_service.dashboard.pages import offline_page

_UNSHOWN: dict[str, Any] = {"graph": True, "stages": {"__all__": {"strategies", "operators"}}}


def report_page(plan: Plan, explained: int, progress: Progress = silent) -> str:
    """`explained` is how many kinds of parameter get the solver's reasons, which take seconds each."""
    Reading(plan).check()
    explanations = []
    for names in _kinds(plan)[:explained]:
        progress(Update(f"Explaining {names[0]}"))
        explanations.append({**explain(plan, names[0]).to_dict(), "names": names})
    progress(Update("Replaying the step"))
    return offline_page(
        {
            "page": "/plans/{id}",
            "params": {},
            "root": "",
            "plan": plan.model_dump(mode="json", exclude=_UNSHOWN),
            "replay": replay(plan).model_dump(mode="json"),
            "exports": exports_of(plan),
            "explanations": explanations,
        }
    )


def _kinds(plan: Plan) -> list[list[str]]:
    """The names that differ only in their numbers and are sharded alike; those with most elements first."""
    kinds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, parameter in plan.parameters.items():
        kinds[re.sub(r"\b\d+\b", "*", name), parameter.model_dump_json(exclude={"stages"})].append(name)
    return sorted(kinds.values(), key=lambda names: -len(names) * math.prod(plan.parameters[names[0]].shape))
