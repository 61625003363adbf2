// Spans on rows of one clock. Each colour is a single filled shape, so that 100,000 spans still zoom freely.
import { el, fill, view } from "../core/dom.js";
import { download } from "../core/files.js";
import { timeUnit } from "../core/format.js";
import { legend } from "./bars.js";
import { axis, chart, colour, plain } from "./charts.js";

const MARGIN = { l: 64, r: 8, t: 24, b: 44 };
const LETTER = 7;
const HINT = "Drag across the chart to zoom, and double-click to go back. Point at a span to see what it is.";

/** A look with a `side` of -1 or 1 is a strip above or below its row's other spans, which it may overlap in time. */
const STRIP = { offset: 0.42, half: 0.045 };
const halfHeight = (look) => (look.side ? STRIP.half : look.thin ? 0.07 : 0.36);

/** Spans as corners of rectangles, row by row. Those that touch are joined, but wide labelled ones stay apart. */
function outline(spans, look, pixel, unit) {
  const [x, y] = [[], []];
  const [top, bottom] = [-1, 1].map((edge) => (look.side ?? 0) * STRIP.offset + edge * halfHeight(look));
  for (const [row, own] of Map.groupBy(spans, (span) => span.row)) {
    const runs = [];
    for (const { start, end, label } of own.sort((a, b) => a.start - b.start)) {
      const stop = label && end - start > 5 * pixel ? end - pixel : end;
      if (runs.length && start - runs.at(-1)[1] < pixel / 50) runs.at(-1)[1] = Math.max(runs.at(-1)[1], stop);
      else runs.push([start, stop]);
    }
    for (const [start, end] of runs) {
      x.push(start / unit, start / unit, end / unit, end / unit);
      y.push(row + bottom, row + top, row + top, row + bottom);
    }
    x.push(null);
    y.push(null);
  }
  return { x, y };
}

/** `step` is from spans.js or schedule.js. `trace()` gives the download, if this chart offers it. */
export function timeline(step, trace) {
  const ui = view("timeline");
  const [unitName, unit] = timeUnit(step.total);
  const rowsHeight = step.rows.length * step.rowHeight;
  let range = [0, step.total];

  function describe(width) {
    const pixel = (range[1] - range[0]) / (width - MARGIN.l - MARGIN.r);
    const visible = step.spans.filter(({ start, end }) => end >= range[0] && start <= range[1]);
    const byLook = Map.groupBy(visible, (span) => span.look);
    const data = step.looks.map((look) => ({
      ...outline(byLook.get(look) ?? [], look, pixel, unit),
      opacity: look.pale ? 0.6 : 1,
      type: "scatter",
      mode: "lines",
      line: { width: 0, simplify: false },
      fill: "toself",
      fillcolor: colour(look.colour),
      hoverinfo: "skip",
    }));
    const labelled = visible.filter(
      ({ label, start, end }) => label && end - start > (label.length * LETTER + 2) * pixel,
    );
    const labels = {
      x: labelled.map(({ start, end }) => (start + end) / 2 / unit),
      y: labelled.map(({ row }) => row),
      text: labelled.map(({ label }) => label),
      mode: "text",
      textfont: { size: 11, color: labelled.map(({ look }) => (look.pale ? colour("ink") : look.light ? "#000" : "#fff")) },
      hoverinfo: "skip",
    };
    const inView = step.phases.map((phase) => ({
      ...phase,
      from: Math.max(phase.start, range[0]),
      to: Math.min(phase.end, range[1]),
    }));
    const title = ({ name, repeats }) => (repeats > 1 ? `${name} × ${repeats}` : name);
    const layout = {
      margin: MARGIN,
      dragmode: "zoom",
      xaxis: axis(step.clock(unitName), {
        range: range.map((x) => x / unit),
        fixedrange: false,
        automargin: false,
        showgrid: false,
        showline: true,
        ticks: "outside",
      }),
      yaxis: axis(null, {
        range: [step.rows.length - 0.5, -0.5],
        tickvals: [...step.rows.keys()],
        ticksuffix: " ",
        ticktext: step.rows,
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
    return { data: [...data, labels], layout };
  }

  const node = chart(step.label, rowsHeight + MARGIN.t + MARGIN.b, describe, () =>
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
    const height = (clientY - box.top - MARGIN.t) / step.rowHeight - 0.5;
    const row = Math.round(height);
    const side = Math.abs(height - row) > 0.33 ? Math.sign(height - row) : undefined;
    const within = (slack, strip) =>
      step.spans.find(
        (span) =>
          span.row === row && span.look.side === strip && span.start - slack <= time && time <= span.end + slack,
      );
    const span = (side && within(2 * pixel, side)) ?? within(0) ?? within(2 * pixel);
    fill(ui.readout, span ? step.words(span) : el("span", { class: "muted" }, HINT));
  });

  const targets = step.stretches;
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
  if (trace) ui.trace.onclick = () => download("trace.json", JSON.stringify(trace()));
  else ui.trace.remove();
  fill(ui.chart, node);
  fill(ui.readout, el("span", { class: "muted" }, HINT));
  fill(ui.legend, legend(step.looks.filter((look) => !look.pale)));
  fill(ui.caption, step.caption);
  return ui.root;
}
