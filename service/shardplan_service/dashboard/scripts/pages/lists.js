// Recent plans, workers and batches.
import { badge, button, code, el, link } from "../core/dom.js";
import { moment, plural, shape } from "../core/format.js";
import { at } from "../core/given.js";
import { figureColumns, listPage, stateBadge } from "./listing.js";

export function plansPage() {
  const picked = new Set();
  const compare = button("Compare two", () =>
    location.assign(at`plans/${[...picked][0]}/compare/${[...picked][1]}`),
  );
  compare.disabled = true;

  function tick({ plan_id, model }) {
    const onchange = ({ target }) => {
      picked[target.checked ? "add" : "delete"](plan_id);
      compare.disabled = picked.size !== 2;
    };
    return el("input", {
      type: "checkbox",
      "aria-label": `Compare ${model}`,
      checked: picked.has(plan_id) && "",
      onchange,
    });
  }

  const name = (row) => [
    el(
      "span",
      { class: "check" },
      tick(row),
      link(at`plans/${row.plan_id}`, row.model, row.cluster && ` on ${row.cluster}`),
    ),
    [" ", !row.fits && stateBadge("no_fit"), row.timed_out && badge("timed out", "warn")],
    el(
      "small",
      {},
      `${row.summary} · mesh ${shape(row.mesh)} · micro-batch ${row.micro_batch} · recompute ${row.recompute}`,
      row.schedule && ` · ${row.schedule}`,
    ),
  ];
  return listPage({
    title: "Plans",
    about:
      "The cached plans that you asked for, newest first. Tick two to compare them. A model with no sequence counts samples as tokens.",
    url: at`v1/plans`,
    columns: () => [{ name: "Plan", key: (row) => row.model, cell: name }, ...figureColumns((row) => row)],
    nothing: ["No plans yet. ", link(at``, "Make the first one"), "."],
    tools: compare,
  });
}

export function workersPage() {
  const gpus = (card) =>
    [...Map.groupBy(card.gpus, String)].map(([name, all]) => `${all.length} × ${name}`).join(", ") || "none";
  return listPage({
    title: "Workers",
    about: "The processes that make and validate plans.",
    url: at`v1/workers`,
    columns: () => [
      { name: "Worker", cell: (card) => [card.id, el("small", {}, card.address)] },
      { name: "Plans at once", cell: (card) => card.jobs },
      { name: "Validates", cell: (card) => (card.validates ? "yes" : "no") },
      { name: "CPUs", cell: (card) => card.cpus },
      { name: "GPUs", cell: gpus },
      { name: "Version", kind: "wide", cell: (card) => code(card.version) },
    ],
    nothing: ["No worker is running, so jobs will wait. Start one with ", code("shardplan worker"), "."],
    live: true,
  });
}

export function batchesPage() {
  return listPage({
    title: "Batches",
    about: "Your sweeps over models, clusters and options, newest first.",
    url: at`v1/batches`,
    columns: () => [
      { name: "Batch", cell: (batch) => link(at`batches/${batch.id}`, `Batch ${batch.id.slice(0, 8)}`) },
      { name: "Size", kind: "number", cell: (batch) => plural(batch.total, "row") },
      { name: "Submitted", kind: "number", cell: (batch) => moment(batch.created_at) },
    ],
    nothing: [
      "You have no batches. Send one with ",
      code(`shardplan batch sweep.yaml --server ${new URL(at``, location).href.slice(0, -1)}`),
      ".",
    ],
  });
}
