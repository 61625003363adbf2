// One parameter: which device holds what, and why.
import { choices, dotted, fill, load, view } from "../core/dom.js";
import { numbering, shape, spelled, whole } from "../core/format.js";
import { parseLayout, product, shardRanges } from "../drawings/geometry.js";
import { holding, layoutWords, rankPicker, shardPicture } from "../drawings/shards.js";
import { explanation } from "./explanation.js";
import { stageSize } from "./stages.js";

const ZERO_STAGES = {
  3: "for each use, and the copy is freed after it",
  2: "once a step, and the copy is kept; its gradient is reduced after each pass",
  1: "once a step, and the copy is kept; its gradient is reduced once a step",
};

function reason({ layout, compute_layout, zero }) {
  if (layout === compute_layout) return "It is used as it is stored, so it is never gathered.";
  return `The master copy and its optimizer state stay as ${layout}. The weight is gathered to ${compute_layout} ${ZERO_STAGES[zero]} (ZeRO-${zero}).`;
}

function stageWords(own, all) {
  const holds =
    own.length > 1
      ? `Stages ${numbering(own)} each hold a copy, and sum their gradients once a step.`
      : `Stage ${own[0]} holds it.`;
  return all.length > own.length
    ? `${holds} Those like it are in stages ${numbering(all)}; choose a rank of another to see its own.`
    : holds;
}

function expertsHeld({ shape: sizes }, layout, mesh, rank) {
  const [[first, end]] = shardRanges(sizes, parseLayout(layout), mesh, rank);
  if (first === end) return "";
  return ` Dimension 0 counts the experts, so that is of ${end - first > 1 ? `experts ${first}–${end - 1}` : `expert ${first}`}.`;
}

export function tensorPanel(plan, parameter, pin) {
  const ui = view("tensor");
  const [mesh, inStage] = [plan.mesh.shape, stageSize(plan)];
  const stageMesh = plan.pipeline ? mesh.with(0, 1) : mesh;
  const stagesOf = (name) => plan.parameters[name].stages ?? [0];
  const allStages = [...new Set(parameter.names.flatMap(stagesOf))].sort((a, b) => a - b);
  const isOfExperts = plan.requires.includes("experts") && parameter.shape.length === 3;
  let [layout, rank] = [parameter.layout, stagesOf(parameter.name)[0] * inStage];
  const picker = rankPicker(product(mesh), (picked) => draw(layout, picked), rank);

  function draw(...wanted) {
    [layout, rank] = wanted;
    const [stage, within] = [Math.floor(rank / inStage), rank % inStage];
    const held = [parameter.name, ...parameter.names].find((name) => stagesOf(name).includes(stage));
    const own = stagesOf(held ?? parameter.name);
    const base = plan.pipeline && (held ? stage : own[0]) * inStage;
    fill(ui.name, dotted(held ?? parameter.name));
    fill(ui.stage, stageWords(own, allStages));
    const words = layoutWords(layout, stageMesh);
    fill(ui.words, plan.pipeline ? `Within a stage, ${words[0].toLowerCase()}${words.slice(1)}` : words);
    fill(ui.picture, shardPicture(parameter.shape, layout, stageMesh, within, picker.set, base));
    ui.picture.classList.toggle("elsewhere", !held);
    fill(
      ui.held,
      held
        ? [
            holding(parameter.shape, layout, mesh, rank),
            isOfExperts && expertsHeld(parameter, layout, mesh, rank),
          ]
        : `Rank ${rank} is in stage ${stage}, and holds none of it.`,
    );
  }

  const forms = [
    ["layout", `Stored ${spelled(parameter.layout)}`],
    ["compute_layout", `Used ${spelled(parameter.compute_layout)}`],
  ];
  ui.stage.hidden = !plan.pipeline;
  fill(
    ui.shape,
    shape(parameter.shape),
    parameter.names.length > 1 && `, and ${whole(parameter.names.length - 1)} more sharded alike`,
  );
  fill(
    ui.which,
    choices("Layout", forms, (key) => draw(parameter[key], rank)),
  );
  fill(ui.follow, picker);
  fill(ui.reason, reason(parameter));
  ui.pin.onclick = () => pin(parameter);
  const explain = () =>
    load(ui.explanation, "Pricing the other layouts", (say) => explanation(plan, parameter, say));
  return Object.assign(ui.root, { explain });
}
