// One device's step on four lanes. Each colour is a single filled shape, so that 100,000 spans still zoom freely.
import { el, fill, view } from "../core/dom.js";
import { download } from "../core/files.js";
import { seconds, timeUnit } from "../core/format.js";
import { legend } from "./bars.js";
import { axis, chart, colour, plain } from "./charts.js";
import { ROWS, laidOut, spanWords, stretches } from "./spans.js";
import { perfettoTrace } from "./trace.js";

const MARGIN = { l: 64, r: 8, t: 24, b: 44 };
const HEIGHT = 240;
const HINT = "Drag across the chart to zoom, and double-click to go back. Point at a span to see what it is.";

/** Spans in view as corners of rectangles. Those closer than `gap` are joined. */
function outline(spans, row, [from, to], gap, unit) {
  const runs = [];
  for (const { start, end } of spans) {
    if (end < from || start > to) continue;
    if (runs.length && Math.abs(start - runs.at(-1)[1]) < gap) runs.at(-1)[1] = end;
    else runs.push([start, end]);
  }
  return {
    x: runs.flatMap(([start, end]) => [start, start, end, end].map((x) => x / unit)),
    y: runs.flatMap(() => [row + 0.36, row - 0.36, row - 0.36, row + 0.36]),
  };
}

export function timeline(replay) {
  const ui = view("timeline");
  const step = laidOut(replay);
  const [unitName, unit] = timeUnit(step.total);
  const byLook = step.looks.map((look) => step.spans.filter((span) => span.look.name === look.name));
  const clock = step.repeats
    ? `Each phase once (${unitName}), of a ${seconds(replay.step_seconds)} step`
    : `Time (${unitName})`;
  let range = [0, step.total];

  function describe(width) {
    const pixel = (range[1] - range[0]) / (width - MARGIN.l - MARGIN.r);
    const data = step.looks.map((look, n) => ({
      ...outline(byLook[n], look.row, range, pixel / 50, unit),
      type: "scatter",
      mode: "lines",
      line: { width: 0, simplify: false },
      fill: "toself",
      fillcolor: colour(look.colour),
      hoverinfo: "skip",
    }));
    const inView = step.phases.map((phase) => ({
      ...phase,
      from: Math.max(phase.start, range[0]),
      to: Math.min(phase.end, range[1]),
    }));
    const title = ({ name, repeats }) => (repeats > 1 ? `${name} × ${repeats}` : name);
    const layout = {
      margin: MARGIN,
      dragmode: "zoom",
      xaxis: axis(clock, {
        range: range.map((x) => x / unit),
        fixedrange: false,
        automargin: false,
        showgrid: false,
        showline: true,
        ticks: "outside",
      }),
      yaxis: axis(null, {
        range: [ROWS.length - 0.5, -0.5],
        tickvals: [...ROWS.keys()],
        ticksuffix: " ",
        ticktext: ROWS,
        showgrid: false,
        automargin: false,
      }),
      shapes: step.phases.slice(1).map(({ start }) => ({
        type: "line",
        x0: start / unit,
        x1: start / unit,
        yref: "paper",
        y0: 0,
        y1: 1.1,
        line: { color: colour("edge"), width: 1 },
      })),
      annotations: inView
        .filter((phase) => (phase.to - phase.from) / pixel > 6.5 * title(phase).length)
        .map((phase) => ({
          text: plain(title(phase)),
          x: (phase.from + phase.to) / 2 / unit,
          xref: "x",
          yref: "paper",
          y: 1,
          yanchor: "bottom",
          showarrow: false,
        })),
    };
    return { data, layout };
  }

  const node = chart("Timeline of compute, exposed communication and the network", HEIGHT, describe, () =>
    node.on("plotly_relayout", (event) => {
      const dragged = [event["xaxis.range[0]"], event["xaxis.range[1]"]].map((x) => x * unit);
      show(...(dragged.some(Number.isNaN) ? [0, step.total] : dragged));
    }),
  );

  function show(from, to) {
    const length = Math.min(Math.max(to - from, 1e-6), step.total);
    const start = Math.min(Math.max(from, 0), step.total - length);
    range = [start, start + length];
    ui.jump.selectedIndex = targets.findIndex((target) => target[1] === from && target[2] === to) + 1;
    node.redraw();
  }

  node.addEventListener("pointermove", ({ clientX, clientY }) => {
    const box = node.getBoundingClientRect();
    const pixel = (range[1] - range[0]) / (box.width - MARGIN.l - MARGIN.r);
    const time = range[0] + (clientX - box.left - MARGIN.l) * pixel;
    const row = Math.floor((ROWS.length * (clientY - box.top - MARGIN.t)) / (HEIGHT - MARGIN.t - MARGIN.b));
    const within = (slack) =>
      step.spans.find(
        (span) => span.look.row === row && span.start - slack <= time && time <= span.end + slack,
      );
    const span = within(0) ?? within(2 * pixel);
    fill(ui.readout, span ? spanWords(span) : el("span", { class: "muted" }, HINT));
  });

  const targets = stretches(step);
  const move = (left, right) => () =>
    show(range[0] + left * (range[1] - range[0]), range[1] + right * (range[1] - range[0]));
  fill(
    ui.jump,
    el("option", { hidden: "" }, "Zoomed by hand"),
    targets.map(([text]) => el("option", {}, text)),
  );
  ui.jump.selectedIndex = 1;
  ui.jump.onchange = () => show(...targets[ui.jump.selectedIndex - 1].slice(1));
  [ui.in.onclick, ui.out.onclick] = [move(1 / 3, -1 / 3), move(-1, 1)];
  [ui.earlier.onclick, ui.later.onclick] = [move(-0.5, -0.5), move(0.5, 0.5)];
  ui.trace.onclick = () => download("trace.json", JSON.stringify(perfettoTrace(replay)));
  fill(ui.chart, node);
  fill(ui.readout, el("span", { class: "muted" }, HINT));
  fill(ui.legend, legend(step.looks.toSorted((a, b) => a.row - b.row)));
  const repeated = step.repeats ? " Passes that repeat are drawn once." : "";
  fill(
    ui.caption,
    `“Blocking” and “Exposed” are communication that delays the step; “Network” runs beside compute.${repeated}`,
  );
  return ui.root;
}
