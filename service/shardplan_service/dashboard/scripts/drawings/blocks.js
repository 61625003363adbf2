// Which of the model's blocks each stage of a pipeline has.
import { el, figure } from "../core/dom.js";
import { count, sum } from "../core/format.js";
import { blockWords, blocksOf, stageRows, stageSize } from "../plan/stages.js";
import { legend } from "./bars.js";

const KEPT = { name: "Blocks that keep their activations", colour: "blue" };
const RECOMPUTED = { name: "Blocks that are recomputed", colour: "yellow" };
const ENDS = { name: "What comes before the blocks, and after", colour: "grey" };

const recomputed = (chunk) =>
  ["full", "selective"].includes(chunk.recompute) ? blocksOf(chunk).length : parseInt(chunk.recompute) || 0;

export function blocksPicture(plan, choose) {
  const last = plan.pipeline.schedule === "dualpipe-v" ? 0 : plan.stages.length - 1; // the head's stage
  const total = plan.stages[last].chunks.at(-1).blocks[1];
  const share = (blocks) => `${(100 * blocks) / (total + 2)}%`;
  const piece = (look, first, length) =>
    length > 0 &&
    el("span", {
      style: { "--colour": `var(--${look.colour})`, left: share(first + 1), width: share(length) },
    });

  function cells(stage) {
    const { chunks } = plan.stages[stage];
    const pieces = chunks.map((chunk) => {
      const [[first, end], again] = [chunk.blocks, recomputed(chunk)];
      return [piece(RECOMPUTED, first, again), piece(KEPT, first + again, end - first - again)];
    });
    const ends = [stage === 0 && piece(ENDS, -1, 1), stage === last && piece(ENDS, total, 1)];
    const [first, size, again] = [stage * stageSize(plan), stageSize(plan), sum(chunks.map(recomputed))];
    return [
      el("span", { class: "track", "aria-hidden": "true" }, pieces, ends),
      `${size > 1 ? `Ranks ${first}–${first + size - 1}` : `Rank ${first}`}: ${blockWords(chunks)}`,
      again > 0 && ` (${again} ${plan.recompute === "selective" ? "partly " : ""}recomputed)`,
      [" · ", figure(plan, `pipeline.stages.${stage}.parameter_count`, count), " parameters"],
    ];
  }

  const rows = stageRows(plan, "Blocks by stage", cells, choose);
  const looks = [KEPT, ...(plan.recompute === "none" ? [] : [RECOMPUTED]), ENDS];
  return Object.assign(el("div", {}, rows, legend(looks)), { mark: rows.mark });
}
