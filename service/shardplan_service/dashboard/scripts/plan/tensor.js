// One parameter: which device holds what, and why.
import { choices, dotted, fill, load, view } from "../core/dom.js";
import { shape, spelled, whole } from "../core/format.js";
import { product } from "../drawings/geometry.js";
import { holding, layoutWords, rankPicker, shardPicture } from "../drawings/shards.js";
import { explanation } from "./explanation.js";

const ZERO_STAGES = {
  3: "for each use, and the copy is freed after it",
  2: "once a step, and the copy is kept; its gradient is reduced after each pass",
  1: "once a step, and the copy is kept; its gradient is reduced once a step",
};

function reason({ layout, compute_layout, zero }) {
  if (layout === compute_layout) return "It is used as it is stored, so the weight itself never travels.";
  return `The master copy and its optimizer state stay as ${layout}. The weight is gathered to ${compute_layout} ${ZERO_STAGES[zero]} (ZeRO-${zero}).`;
}

export function tensorPanel(plan, parameter, pin) {
  const ui = view("tensor");
  const mesh = plan.mesh.shape;
  let [layout, rank] = [parameter.layout, 0];
  const picker = rankPicker(product(mesh), (picked) => draw(layout, picked));

  function draw(...wanted) {
    [layout, rank] = wanted;
    fill(ui.words, layoutWords(layout, mesh));
    fill(ui.picture, shardPicture(parameter.shape, layout, mesh, rank, picker.set));
    fill(ui.held, holding(parameter.shape, layout, mesh, rank));
  }

  const forms = [
    ["layout", `Stored ${spelled(parameter.layout)}`],
    ["compute_layout", `Used ${spelled(parameter.compute_layout)}`],
  ];
  fill(ui.name, dotted(parameter.name));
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
