// One batch, as a sortable table and a chart.
import { get, send } from "../core/api.js";
import { aside, button, el, empty, fill, heading, link } from "../core/dom.js";
import { download } from "../core/files.js";
import { bytes, plural, spaced, whole } from "../core/format.js";
import { at } from "../core/given.js";
import { ended, failure } from "../core/jobs.js";
import { table } from "../core/table.js";
import { memoryAgainstTime } from "../drawings/scatter.js";
import { figureColumns, keepFresh, stateBadge } from "./listing.js";

const COLOURS = ["blue", "orange", "green", "pink", "sky", "red"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon"];

function optionWords(options) {
  const spell = (value) => {
    if (Array.isArray(value)) return value.join(typeof value[0] === "number" ? "x" : " ");
    return typeof value === "object"
      ? Object.entries(value)
          .map((pair) => pair.join("="))
          .join(",")
      : value;
  };
  return Object.entries(options)
    .map(([name, value]) => `${spaced(name)} ${["memory_limit", "host_memory"].includes(name) ? bytes(value) : spell(value)}`)
    .join(" · ");
}

const COLUMNS = [
  {
    name: "Model",
    key: (row) => row.model,
    cell: (row) => [
      row.figures ? link(at`plans/${row.figures.plan_id}`, row.model) : row.model,
      row.label && ` (${row.label})`,
      el("small", {}, optionWords(row.options)),
    ],
  },
  { name: "Cluster", kind: "unbroken", key: (row) => row.cluster, cell: (row) => row.cluster },
  {
    name: "Result",
    kind: "wide",
    key: (row) => row.state,
    cell: (row) => [stateBadge(row.state), el("small", {}, row.detail ?? row.figures?.tight ?? row.figures?.summary)],
  },
  ...figureColumns((row) => row.figures),
];

function batchChart(rows) {
  const done = rows.filter((row) => row.state === "done");
  if (!done.length) return empty("No row has a plan that fits yet.");
  const key = new Set(done.map((row) => row.model)).size > 1 ? "model" : "cluster";
  const series = [...Map.groupBy(done, (row) => row[key])].map(([name, own], n) => ({
    name,
    colour: COLOURS[n % COLOURS.length],
    symbol: SYMBOLS[n % SYMBOLS.length],
    points: own.map((row) => ({ ...row.figures, name: `${row.label ?? row.model} on ${row.cluster}` })),
  }));
  const onPick = (point) => location.assign(at`plans/${point.plan_id}`);
  return [
    memoryAgainstTime(series, { onPick }),
    aside("Each point is a row that fits. Choose one to open its plan."),
  ];
}

export async function batchPage({ id }) {
  const url = at`v1/batches/${id}`;
  const [status, rows, drawing] = [el("span"), el("div", { class: "card" }), el("div")];
  const order = {};
  let batch = null;

  function show(latest) {
    const isNews = JSON.stringify(latest.counts) !== JSON.stringify(batch?.counts);
    batch = latest;
    if (!isNews) return;
    cancel.hidden = ended(batch);
    fill(
      status,
      stateBadge(batch.state),
      ` ${whole(batch.finished)} of ${plural(batch.total, "row")} have ended.`,
    );
    fill(rows, table(COLUMNS, batch.rows, { order }));
    fill(drawing, batchChart(batch.rows));
  }

  const act = (work) => () => work().catch((error) => rows.prepend(failure(error)));
  const cancel = button(
    "Cancel the rest",
    act(async () => show(await (await send("DELETE", url)).json())),
  );
  const csv = button(
    "Download CSV",
    act(async () => download("batch.csv", await (await send("GET", `${url}?format=csv`)).blob())),
  );
  show(await get(url));
  const top = el(
    "div",
    { class: "row spread" },
    heading(`Batch ${id.slice(0, 8)}`, status),
    el("div", { class: "row" }, cancel, csv),
  );
  const page = el(
    "div",
    { class: "stack" },
    top,
    el("div", { class: "card" }, el("h2", {}, "Memory against time"), drawing),
    rows,
  );
  keepFresh(
    rows,
    () => !ended(batch),
    async () => show(await get(url)),
  );
  return page;
}
