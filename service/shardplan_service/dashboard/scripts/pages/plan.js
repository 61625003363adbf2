import { get } from "../core/api.js";
import { el, heading } from "../core/dom.js";
import { at, given, offline } from "../core/given.js";
import { comparison } from "../plan/comparison.js";
import { fitSection } from "../plan/fit.js";
import { launchSection } from "../plan/launch.js";
import { layoutSection } from "../plan/layout.js";
import { overview } from "../plan/overview.js";
import { speedSection } from "../plan/speed.js";
import { timeSection } from "../plan/time.js";
import { trustSection } from "../plan/trust.js";
import { whatIfSection } from "../plan/what_if.js";

export async function planPage({ id }) {
  const plan = offline ? given.plan : await get(at`v1/plans/${id}`);
  const whatIf = whatIfSection(plan);
  const page = overview(plan);
  page.append(
    fitSection(plan),
    speedSection(plan, whatIf.open),
    layoutSection(plan, whatIf.pin),
    timeSection(plan),
    whatIf.root,
    trustSection(plan),
    launchSection(plan),
  );
  return page;
}

export async function comparePage({ id, other }, say) {
  const [a, b] = await Promise.all([id, other].map((each) => get(at`v1/plans/${each}`)));
  const card = el("div", { class: "card" }, await comparison(a, b, ["Plan A", "Plan B"], say));
  return el(
    "div",
    { class: "stack" },
    heading(`Two plans for ${[...new Set([a.workload.model, b.workload.model])].join(" and ")}`),
    card,
  );
}
