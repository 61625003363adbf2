// Two plans side by side.
import { aside, badge, code, dotted, el, fill, link, note, view } from "../core/dom.js";
import { bytes, capital, change, percent, seconds, sum, whole } from "../core/format.js";
import { at, given } from "../core/given.js";
import { worded } from "../core/messages.js";
import { table } from "../core/table.js";
import { bar, legend, memoryParts, timeParts } from "../drawings/bars.js";
import { comparisonOf } from "./findings.js";

const MOST_PARAMETERS = 30;
const FORMATS = { seconds, bytes, count: whole, share: percent };
const NAMES = { "peak memory": "Peak tensors" };
const SHOWN_EVEN_IF_EQUAL = ["plan", "fits", "step", "peak memory"];

export async function comparison(a, b, names, say) {
  const found = await comparisonOf(a, b, say);
  const ui = view("comparison");
  const sides = (cell) =>
    ["first", "second"].map((side, n) => ({ name: names[n], cell: (row) => cell(row[side], row) }));
  const value = (each, { unit }) =>
    unit === "text" ? dotted(each) : el("data", { value: each }, FORMATS[unit](each));
  const figures = (rows) =>
    table(
      [
        { name: "", cell: (row) => NAMES[row.name] ?? capital(row.name.split(": ").at(-1)) },
        ...sides(value),
        {
          name: "Change",
          kind: "number",
          cell: (row) => row.unit !== "text" && change(row.first, row.second),
        },
      ],
      rows,
      { narrow: true },
    );
  const [first, second] = [a, b].map((plan) => plan.memory.reserve_bytes);
  const reserve = first || second ? [{ name: "peak: reserve", unit: "bytes", first, second }] : [];
  const partsOf = (whole) =>
    figures([...found.rows, ...reserve].filter((row) => row.name.startsWith(`${whole}: `)));
  const matters = (row) =>
    !row.name.includes(": ") && (row.first !== row.second || SHOWN_EVEN_IF_EQUAL.includes(row.name));

  const inline = given.page === "/plans/{id}";
  const links = inline
    ? [
        link(at`plans/${b.id}`, "Open the what-if plan"),
        link(at`plans/${a.id}/compare/${b.id}`, "Link to this comparison"),
      ]
    : [link(at`plans/${a.id}`, `Open ${names[0]}`), link(at`plans/${b.id}`, `Open ${names[1]}`)];
  fill(
    ui.answer,
    el("strong", {}, verdict(a, b, found, inline ? "The what-if plan" : names[1])),
    el("span", { class: "row" }, links),
  );
  ui.answer.after(
    ...b.warnings
      .filter((text) => !a.warnings.includes(text))
      .map((text) => note("warn", `${names[1]}:`, worded(text))),
  );
  fill(ui.table, figures(found.rows.filter(matters)));
  fill(ui.time, pairedBars([a, b].map(timeParts), names, seconds), partsOf("step"));
  fill(ui.memory, pairedBars([a, b].map(memoryParts), names, bytes), partsOf("peak"));

  const weights = found.weights.slice(0, MOST_PARAMETERS);
  const columns = [
    { name: "Parameter", cell: (row) => [code(row.names), " ", row.count > 1 && badge(`× ${row.count}`)] },
    ...sides((held) => held?.replace("ZeRO-", "ZeRO\u2011") ?? "not in this model"),
  ];
  fill(
    ui.parameters,
    weights.length ? table(columns, weights) : aside("None: each has the same layouts in both."),
    found.weights.length > weights.length &&
      aside(`${found.weights.length - weights.length} more are not shown.`),
    String(a.mesh.shape) !== String(b.mesh.shape) &&
      aside("The meshes differ, so each plan numbers its own axes."),
  );
  return ui.root;
}

function verdict(a, b, { same_decisions, same_work }, subject) {
  if (same_decisions && a.step_seconds === b.step_seconds) return `${subject} makes the very same decisions.`;
  const amount = (from, to, what) =>
    Math.abs(to / from - 1) < 0.0005
      ? `the same ${what}`
      : `${percent(Math.abs(to / from - 1))} ${to > from ? "more" : "less"} ${what}`;
  const memory = amount(a.memory.peak_bytes, b.memory.peak_bytes, "memory for tensors");
  return same_work
    ? `${subject} takes ${amount(a.step_seconds, b.step_seconds, "time")} a step, and ${memory}.`
    : `Their steps are not the same work. ${subject} has ${amount(a.tokens_per_second, b.tokens_per_second, "throughput")}, and takes ${memory}.`;
}

function pairedBars(both, names, format) {
  const totals = both.map((parts) => sum(parts.map((part) => part.value)));
  const kinds = new Map(both.flat().map((part) => [part.name, { ...part, label: null }]));
  const bars = both.map((parts, n) => [
    aside(`${names[n]}: ${format(totals[n])}`),
    bar(parts, Math.max(...totals)),
  ]);
  return [bars, legend([...kinds.values()])];
}
