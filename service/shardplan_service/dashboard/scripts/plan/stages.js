// A pipeline's stages: what each has, and the rows that show them side by side.
import { el } from "../core/dom.js";
import { numbering, plural } from "../core/format.js";
import { product } from "../drawings/geometry.js";

export const stageSize = (plan) => product(plan.mesh.shape) / (plan.pipeline?.stages.length ?? 1);

export const blocksOf = ({ blocks: [first, end] }) =>
  Array.from({ length: end - first }, (_, n) => first + n);

export function blockWords(chunks) {
  const blocks = chunks.flatMap(blocksOf);
  const begun = blocks.length > 0 && `${blocks.length > 1 ? "blocks" : "block"} ${numbering(blocks)}`;
  // Where cuts fall inside blocks, a block counts for the chunk in which it begins.
  const cuts = chunks.filter(({ parts }) => parts?.span[0]).map(({ parts }) => parts.begins_at);
  const from = cuts.length > 0 && `from ${cuts.slice(0, 2).join(" and ")}${cuts.length > 2 ? " …" : ""}`;
  return [begun, from].filter(Boolean).join(", ") || "only the head";
}

const SCHEDULES = { "1f1b": "1F1B", "interleaved-1f1b": "interleaved 1F1B", "dualpipe-v": "DualPipeV" };

/** The number of a stage's `n`th chunk. Chunks go to the stages in turn, or in a V down the stages and back. */
export function chunkNumber({ pipeline }, stage, n) {
  const count = pipeline.stages.length;
  return n * count + (pipeline.schedule === "dualpipe-v" && n ? count - 1 - stage : stage);
}

export function scheduleWords({ pipeline }) {
  const chunks = pipeline.interleave > 1 ? ` of ${pipeline.interleave} chunks each` : "";
  const name = SCHEDULES[pipeline.schedule] ?? pipeline.schedule;
  return `${plural(pipeline.stages.length, "stage")}${chunks}, in the ${name} schedule`;
}

/** What the tensors on one of a stage's devices may take. On a mixed cluster each stage has its own limit. */
export function roomOf({ pipeline, memory }, stage) {
  const own = pipeline.stages[stage].limit_bytes ? pipeline.stages[stage] : memory;
  return own.limit_bytes - (own.reserve_bytes ?? 0);
}

/** The stage whose `value(report)` is the largest. */
export function stageWithMost({ pipeline }, value) {
  const values = pipeline.stages.map(value);
  return values.indexOf(Math.max(...values));
}

/** A button for each stage, with the picture and the words that `cells(stage)` gives. `mark(stage)` presses one. */
export function stageRows(plan, label, cells, choose) {
  const rows = plan.pipeline.stages.map(({ device }, stage) => {
    const [picture, ...words] = cells(stage);
    const onclick = () => choose(stage);
    return el(
      "button",
      { type: "button", onclick },
      el("span", {}, `Stage ${stage}`),
      picture,
      el("small", {}, device && `${device} · `, words),
    );
  });
  const mark = (stage) => rows.forEach((row, n) => (row.ariaPressed = n === stage));
  return Object.assign(el("div", { class: "stages", role: "group", "aria-label": label }, rows), { mark });
}
