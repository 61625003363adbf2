// The solver's reasons for a parameter's layouts, and what the next best would cost.
import { aside, badge, code, el } from "../core/dom.js";
import { bytes, change } from "../core/format.js";
import { table } from "../core/table.js";
import { explanationOf } from "./findings.js";

export async function explanation(plan, { name }, say) {
  const found = await explanationOf(plan, name, say);
  if (!found)
    return aside("For the solver's reasons, run ", code("shardplan explain"), " with this plan and name.");
  const columns = [
    {
      name: "Instead",
      cell: (other) => [
        other.choice,
        " ",
        !other.fits && badge("too large", "bad"),
        " ",
        other.idles && badge("leaves devices idle"),
      ],
    },
    { name: "Step", kind: "number", cell: (other) => change(found.step_seconds, other.step_seconds) },
    { name: "Peak tensors", kind: "number", cell: (other) => bytes(other.peak_bytes) },
  ];
  const decision = ({ subject, choice, reason, others }) => [
    el(
      "p",
      {},
      el("strong", {}, subject === found.module ? "The weight" : subject.split(" in ")[0], `: ${choice}.`),
      ` ${reason}`,
    ),
    others.length > 0 &&
      el(
        "details",
        { class: "small" },
        el("summary", {}, "The other choices"),
        table(columns, others, { narrow: true }),
      ),
  ];
  return el("div", { class: "stack tight" }, found.decisions.map(decision), aside(found.notes.join(" ")));
}
