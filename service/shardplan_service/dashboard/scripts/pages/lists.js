// Recent plans, jobs, workers and batches.
import { get, pause, send } from "../core/api.js";
import { badge, button, code, el, empty, fill, heading, link } from "../core/dom.js";
import { bytes, capital, count, moment, percent, plural, seconds, shape, spaced } from "../core/format.js";
import { at } from "../core/given.js";
import { ended, failure, follow } from "../core/jobs.js";
import { table } from "../core/table.js";

const PAGE = 50;
const TONES = { done: "good", running: "warn", failed: "bad", no_fit: "bad" };

export const stateBadge = (state) => badge(state === "no_fit" ? "does not fit" : spaced(state), TONES[state]);

/** Columns for the Figures that `of(row)` gives, if it gives any. */
export function figureColumns(of) {
  const column = (name, key, format) => ({
    name,
    kind: "number",
    key: (row) => of(row)?.[key],
    cell: (row) => of(row) && el("data", { value: of(row)[key] }, format(of(row)[key])),
  });
  return [
    column("Step", "step_seconds", seconds),
    column("Tokens/s", "tokens_per_second", count),
    column("MFU", "mfu", percent),
    column("Peak", "peak_bytes", bytes),
  ];
}

/** Calls `refresh` every two seconds while `isLive()`, but not under a reader's hands or in a hidden tab. */
export async function keepFresh(place, isLive, refresh) {
  const trouble = el("div");
  place.before(trouble);
  while (isLive()) {
    await pause(2);
    if (document.hidden || place.querySelector(":focus-visible")) continue;
    await refresh().then(
      () => fill(trouble),
      (error) => fill(trouble, failure(error)),
    );
  }
}

async function listPage({ title, about, url, columns, nothing, live = false, tools }) {
  const place = el("div", { class: "card stack" });
  const page = el(
    "div",
    { class: "stack" },
    el("div", { class: "row spread" }, heading(title, about), tools),
    place,
  );
  const order = {};
  let [pages, drawn] = [1, null];

  async function refresh() {
    const items = [];
    let next = "";
    for (let n = 0; n < pages && next !== null; n++) {
      const found = await get(`${url}?${new URLSearchParams({ limit: PAGE, after: next })}`);
      items.push(...found.items);
      next = found.next;
    }
    if (drawn === (drawn = JSON.stringify([items, next]))) return;
    const act = (work) => () =>
      work()
        .then(refresh)
        .catch((error) => place.append(failure(error)));
    const more =
      next !== null &&
      el(
        "div",
        {},
        button(
          "Show more",
          act(async () => pages++),
        ),
      );
    fill(place, items.length ? table(columns(act), items, { order }) : empty(nothing), more);
  }

  await refresh();
  keepFresh(place, () => live, refresh);
  return page;
}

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
    ),
  ];
  return listPage({
    title: "Plans",
    about:
      "Every plan in the cache, newest first. Tick two to compare them. A model with no sequence counts samples as tokens.",
    url: at`v1/plans`,
    columns: () => [{ name: "Plan", key: (row) => row.model, cell: name }, ...figureColumns((row) => row)],
    nothing: ["No plans yet. ", link(at``, "Make the first one"), "."],
    tools: compare,
  });
}

const resultOf = (job) => `${at`plans/${job.plan_id}`}${job.kind === "validation" ? "#trust" : ""}`;

export function jobsPage() {
  const name = (job) => {
    const text = job.figures ? `Plan of ${job.figures.model}` : `${capital(job.kind)} ${job.id.slice(0, 8)}`;
    const best = job.best_seconds && `best so far ${seconds(job.best_seconds)}`;
    const detail =
      job.error?.detail ??
      job.figures?.summary ??
      job.report?.ran ??
      [job.stage, best].filter(Boolean).join(", ");
    return [link(at`jobs/${job.id}`, text), el("small", {}, detail)];
  };
  const state = (job) =>
    job.report?.ok === false
      ? badge("mismatch", "bad")
      : stateBadge(job.error?.cause === "no_fit" ? "no_fit" : job.state);
  return listPage({
    title: "Jobs",
    about: "Yours, newest first.",
    url: at`v1/jobs`,
    columns: (act) => [
      { name: "Job", cell: name },
      { name: "State", cell: state },
      { name: "Submitted", kind: "number", cell: (job) => moment(job.created_at) },
      {
        name: "Took",
        kind: "number",
        cell: (job) =>
          ended(job)
            ? seconds(job.ended_at - job.created_at)
            : button(
                "Cancel",
                act(() => send("DELETE", at`v1/jobs/${job.id}`)),
                "quiet",
              ),
      },
    ],
    nothing: "You have no jobs.",
    live: true,
  });
}

export async function jobPage({ id }) {
  const job = await get(at`v1/jobs/${id}`);
  const place = el("div");
  follow(job, place).then(
    (done) =>
      done.kind !== "calibration" && done.plan_id
        ? location.replace(resultOf(done))
        : fill(place, el("pre", {}, JSON.stringify(done.report, null, 1))),
    (error) => fill(place, failure(error)),
  );
  return el(
    "div",
    { class: "narrow stack" },
    heading(`Job ${id.slice(0, 8)}`, `Submitted ${moment(job.created_at)} by ${job.owner}.`),
    place,
  );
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
