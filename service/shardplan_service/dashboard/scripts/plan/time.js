// Where does the time go?
import { badge, button, code, dotted, el, empty, figure, fill, load, view } from "../core/dom.js";
import { axes, bytes, capital, collective, percent, seconds, shape, spelled, whole } from "../core/format.js";
import { at, offline } from "../core/given.js";
import { focusRow, table } from "../core/table.js";
import { bar, legend, timeParts } from "../drawings/bars.js";
import { laidOutSchedule } from "../drawings/schedule.js";
import { laidOut } from "../drawings/spans.js";
import { timeline } from "../drawings/timeline.js";
import { perfettoTrace } from "../drawings/trace.js";
import { replayOf, staleNote } from "./findings.js";
import { blockWords, chunkNumber, scheduleWords, stageWithMost } from "./stages.js";

const ROWS_AT_FIRST = 6;

export function timeSection(plan) {
  const ui = view("time");
  const share = (part) => percent(part / plan.step_seconds);
  const waiting = plan.time.blocking_seconds + plan.time.exposed_seconds;
  const busiest = plan.pipeline && stageWithMost(plan, ({ time }) => -(time.bubble_seconds ?? 0));
  const where = plan.pipeline ? ` on the busiest stage, number ${busiest}` : "";
  fill(
    ui.answer,
    el("strong", {}, `${share(plan.time.compute_seconds)} of the step is compute${where}.`),
    waiting
      ? ` The device waits for communication for ${seconds(waiting)}, or ${share(waiting)}.`
      : " The device never waits for communication.",
    plan.pipeline &&
      ` It waits for the other stages for ${share(plan.time.bubble_seconds ?? 0)}: the bubble. The pipeline has ${scheduleWords(plan)}.`,
  );
  fill(ui.bar, bar(timeParts(plan), plan.step_seconds), legend(timeParts(plan)));

  const rows = plan.collectives.map((row, n) => ({ ...row, n, paths: el("div") }));
  const draw = (most) => {
    const showAll = () => {
      draw(rows.length);
      focusRow(ui.collectives, most);
    };
    const more = rows.length > most && button(`Show all ${rows.length}`, showAll, "quiet");
    fill(
      ui.collectives,
      rows.length
        ? [collectivesTable(plan, rows.slice(0, most)), more]
        : empty("This plan runs no collective."),
    );
  };
  draw(ROWS_AT_FIRST);
  load(ui.timeline, "Replaying the step", async (say) => {
    const replay = await replayOf(plan, say);
    for (const row of rows)
      fill(
        row.paths,
        replay.paths[row.n].map((path) => route(plan, path, replay.cluster)),
      );
    const step = plan.pipeline ? laidOutSchedule(replay) : laidOut(replay);
    const drawn = timeline(step, () => perfettoTrace(replay));
    return [staleNote(plan, replay), drawn, plan.pipeline && chunkTimeline(plan, replay, busiest)];
  });
  if (plan.pipeline) {
    fill(ui.timelineTitle, "The schedule");
    ui.collectivesTitle.append(" of the busiest stage");
  }
  return ui.root;
}

function chunkTimeline(plan, replay, first) {
  const ui = view("chunk");
  const option = (stage) => (chunk, n) => {
    const number = chunkNumber(plan, stage, n);
    const name = plan.pipeline.interleave > 1 ? `Stage ${stage}, chunk ${number}` : `Stage ${stage}`;
    return el("option", { value: number }, `${name}: ${blockWords([chunk])}`);
  };
  fill(
    ui.which,
    plan.stages.map(({ chunks }, stage) => chunks.map(option(stage))),
  );
  ui.which.value = first;
  ui.which.onchange = () => fill(ui.timeline, timeline(laidOut(replay, Number(ui.which.value))));
  ui.which.onchange();
  return ui.root;
}

function collectivesTable(plan, rows) {
  const number = (name, key, format) => ({
    name,
    kind: "number",
    cell: ({ n }) => figure(plan, `collectives.${n}.${key}`, format),
  });
  const overlap = (row) => (row.blocking ? badge("blocks", "bad") : badge("beside compute"));
  const columns = [
    { name: "What moves, and its path", cell: (row) => [dotted(capital(row.what)), row.paths] },
    {
      name: "",
      kind: "wide",
      cell: (row) => [`${collective(row.kind)} over ${axes(row.axes)}`, " ", overlap(row)],
    },
    number("Calls", "calls", whole),
    number("Buffers", "bytes", bytes),
    number("A step", "seconds", seconds),
  ];
  return table(columns, rows);
}

function route(plan, path, cluster) {
  const steps = path.steps.map((step) => [
    el("span", { class: "muted" }, ` → ${collective(step.kind)} → `),
    code(spelled(step.layout)),
  ]);
  const query = new URLSearchParams({
    source: spelled(path.source),
    target: spelled(path.steps.at(-1).layout),
    shape: path.shape.join("x") || "scalar",
    mesh: plan.mesh.shape.join("x"),
    dtype: path.dtype,
  });
  if (cluster) query.set("cluster", cluster);
  const sizes = offline
    ? shape(path.shape)
    : el("a", { href: `${at`reshard`}?${query}`, title: "Open in the reshard explorer" }, shape(path.shape));
  return el("div", { class: "route" }, sizes, ": ", code(spelled(path.source)), steps);
}
