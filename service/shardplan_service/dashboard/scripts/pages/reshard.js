// Two layouts in, and the path between them drawn step by step.
import { ask } from "../core/api.js";
import { aside, choices, code, el, fill, view } from "../core/dom.js";
import { axes, bytes, capital, collective, plural, seconds, spelled } from "../core/format.js";
import { givenOnly, keepInAddress, onSubmit, readOptions, restoreFromAddress } from "../core/forms.js";
import { at } from "../core/given.js";
import { product } from "../drawings/geometry.js";
import { holding, layoutWords, rankPicker, shardPicture } from "../drawings/shards.js";

const MEANINGS = {
  slice: "Each device keeps a part of what it has. Nothing is sent.",
  all_gather: "Each device receives the shards of the others in its group.",
  all_to_all: "Devices trade pieces, so that another dimension is the split one.",
  all_reduce: "The terms are combined, and every device gets the result.",
  reduce_scatter: "The terms are combined, and each device gets one part of the result.",
  permute: "Whole shards change devices.",
  make_partial: "Each device pads its shard into one term of a reduction. Nothing is sent.",
  exchange: "Each device receives just the pieces that it lacks.",
};

export function reshardPage() {
  const ui = view("reshard");
  document.title = "Reshard explorer · shardplan";
  restoreFromAddress(ui.form);

  async function find() {
    keepInAddress(ui.form);
    const say = (text) => fill(ui.outcome.firstChild, text);
    fill(ui.outcome, pathView(await ask(at`v1/reshard`, say, givenOnly(readOptions(ui.form)))));
  }

  onSubmit(ui.form, ui.outcome, find);
  ui.form.dispatchEvent(new Event("submit"));
  return ui.root;
}

function pathView(path) {
  const cards = el("ol", { class: "path" });
  const withoutSums = (layout) => layout.split("+")[0];
  const ways = [[{ source: path.source, steps: path.steps }, "The tensor"]];
  if (path.backward_steps)
    ways.push([{ source: withoutSums(path.target), steps: path.backward_steps }, "Its gradient, back"]);
  let [way, rank] = [null, 0];
  const picker = rankPicker(product(path.mesh), (picked) => draw(way, picked));

  function card(title, layout, ...words) {
    const header = el("header", {}, el("h3", {}, title, ": ", code(spelled(layout))), words);
    const held = el("p", { class: "readout" }, holding(path.shape, layout, path.mesh, rank));
    return el(
      "li",
      { class: "card stack tight" },
      header,
      shardPicture(path.shape, layout, path.mesh, rank, picker.set),
      held,
    );
  }

  function draw(...wanted) {
    [way, rank] = wanted;
    const steps = way.steps.map((step, n) => {
      const cost = aside(
        `Over ${axes(step.axes)} · ${seconds(step.seconds)} · leaves ${bytes(step.output_bytes)} a device`,
      );
      return card(
        `${n + 1}. ${capital(collective(step.kind))}`,
        step.layout,
        el("p", { class: "small" }, MEANINGS[step.kind]),
        cost,
      );
    });
    fill(
      cards,
      card(
        "Start",
        way.source,
        el("p", { class: "small" }, layoutWords(way.source, path.mesh)),
        !steps.length && aside("Nothing has to move."),
      ),
      steps,
    );
  }

  const back = path.backward_steps ? ` Its gradient's way back takes ${seconds(path.backward_seconds)}.` : "";
  const answer = el(
    "p",
    { class: "answer", role: "status" },
    el("strong", {}, `${plural(path.steps.length, "step")}, ${seconds(path.forward_seconds)}.`),
    ` The busiest device receives ${bytes(path.received_bytes)}, and the largest shard on the way is ${bytes(path.peak_bytes)}.${back}`,
  );
  return [
    answer,
    el(
      "div",
      { class: "row spread" },
      choices("Direction", ways, (chosen) => draw(chosen, rank)),
      picker,
    ),
    cards,
  ];
}
