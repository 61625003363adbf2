import { byteUnit, bytes, seconds, timeUnit } from "../core/format.js";
import { axis, chart, colour, plain, rule } from "./charts.js";
import { placeLabels } from "./labels.js";

/**
 * Memory against time. A series is `{ name, colour, symbol, size, joined, points }`, and a point
 * `{ name, step_seconds, peak_bytes, label }`. Series differ in symbol as well as colour.
 */
export function memoryAgainstTime(series, { limit, onPick } = {}) {
  const shown = series.filter(({ points }) => points.length);
  const points = shown.flatMap((each) => each.points);
  const [most, slowest] = ["peak_bytes", "step_seconds"].map((key) =>
    Math.max(...points.map((point) => point[key])),
  );
  const widest = Math.max(most, limit < 3 * most ? limit : 0);
  const [[sizeName, size], [timeName, time]] = [byteUnit(widest), timeUnit(slowest)];

  const fastest = Math.min(...points.map((point) => point.step_seconds));
  const slack = 0.18 * Math.max(slowest - fastest, 0.05 * slowest);
  const [low, high] = [Math.max(fastest - slack, 0), slowest + slack];

  /** In pixels, and only roughly: Plotly settles the margins after this. */
  function labelPlaces(width) {
    const area = { width: width - 65, height: width < 500 ? 210 : 250 };
    const across = (nbytes) => (area.width * nbytes) / (1.1 * widest);
    const spots = points.map((point) => ({
      label: point.label,
      x: across(point.peak_bytes),
      y: (area.height * (high - point.step_seconds)) / (high - low),
    }));
    const line = limit <= widest ? [{ x: across(limit), y: 0, width: 2, height: 2 * area.height }] : [];
    return new Map(placeLabels(spots, area, line).map((place, n) => [points[n], place]));
  }

  const trace = (each, places) => ({
    type: "scatter",
    name: plain(each.name),
    mode: each.joined ? "lines+markers" : "markers+text",
    x: each.points.map((point) => point.peak_bytes / size),
    y: each.points.map((point) => point.step_seconds / time),
    text: each.points.map((point) => (places.get(point) ? plain(point.label) : "")),
    textposition: each.points.map((point) => places.get(point) ?? "top center"),
    hovertext: each.points.map(
      (point) => `${plain(point.name)}<br>${seconds(point.step_seconds)}, ${bytes(point.peak_bytes)}`,
    ),
    hoverinfo: "text",
    cliponaxis: false,
    marker: { color: colour(each.colour), symbol: each.symbol, size: each.size ?? 10 },
    line: { color: colour(each.colour), width: 1.5 },
  });
  const limits = () => (limit > 0 && limit <= widest ? [rule({ x: limit / size }, "Fits up to here")] : []);
  const describe = (width) => ({
    data: shown.map((each) => trace(each, labelPlaces(width))),
    layout: {
      xaxis: axis(`Tensors at the peak (${sizeName} a device)`, { range: [0, (1.1 * widest) / size] }),
      yaxis: axis(`Step (${timeName})`, { range: [low / time, high / time] }),
      shapes: limits().map(({ shape }) => shape),
      annotations: limits().map(({ label }) => label),
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { size: width < 500 ? 11 : 12 } },
    },
  });
  const listen = (node) =>
    onPick &&
    node.on("plotly_click", ({ points: [hit] }) => onPick(shown[hit.curveNumber].points[hit.pointIndex]));
  return chart("Step time against memory. The table has the same figures.", 340, describe, listen);
}
