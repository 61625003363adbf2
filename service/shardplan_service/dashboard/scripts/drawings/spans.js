// A replay's spans as the timeline shows them: on one clock, each with its lane, colour and words.
import { el } from "../core/dom.js";
import { axes, bytes, capital, collective, seconds } from "../core/format.js";
import { timeKind } from "./bars.js";

const ROWS = ["Compute", "Blocking", "Exposed", "Network", "Host link"];
const LOOKS = {
  compute: { row: 0, ...timeKind("compute_seconds") },
  recompute: { row: 0, name: "Recompute", colour: "yellow" },
  optimizer: { row: 0, ...timeKind("optimizer_seconds") },
  blocking: { row: 1, ...timeKind("blocking_seconds"), hatched: false },
  exposed: { row: 2, ...timeKind("exposed_seconds"), hatched: false },
  host: { row: 0, ...timeKind("host_seconds"), hatched: false },
  weights: { row: 3, name: "Gathering weights", colour: "green" },
  gradients: { row: 3, name: "Reducing gradients", colour: "sky" },
  "to the host": { row: 4, name: "Copying to the host", colour: "pink" },
  "from the host": { row: 4, name: "Copying from the host", colour: "yellow" },
};
const PURPOSES = {
  "compute weights": "converting weights",
  "compute gradients": "converting and adding gradients",
  "exposed weights": "waiting for weights",
  "exposed gradients": "waiting for gradients",
  "exposed offloaded activations": "waiting for a copy to or from the host",
  "background to the host": "saved activations",
  "background from the host": "saved activations",
  "exposed slowdown": "compute slowed by the traffic beside it",
};

function lookOf({ lane, what }) {
  const known = LOOKS[lane === "background" || what === "recompute" ? what : lane];
  return known ?? { row: lane === "background" ? 3 : 0, ...timeKind(`${lane}_seconds`) };
}

/** The start of a gather or of a reduction leaves traffic running, which is drawn to its end. */
const extent = ({ seconds: busy, spans, chunk }) =>
  chunk === undefined ? busy : spans.reduce((most, span) => Math.max(most, (span[2] + span[3]) / 1e9), busy);

/** The phases end to end, each once, and their spans on that clock. In a pipeline, those of one `chunk`. */
export function laidOut({ phases: all, activities, operators, step_seconds }, chunk) {
  const phases = all.filter((phase) => phase.chunk === chunk && phase.spans.length);
  const named = new Map(activities.map(lookOf).map((look) => [look.name, look]));
  const looks = activities.map((activity) => named.get(lookOf(activity).name));
  let clock = 0;
  const placed = phases.map((phase) => ({ ...phase, start: clock, end: (clock += extent(phase)) }));
  const spans = placed.flatMap((phase) =>
    phase.spans.map(([activity, operator, start, length, size]) => ({
      ...activities[activity],
      ...operators[operator],
      look: looks[activity],
      row: looks[activity].row,
      phase,
      start: phase.start + start / 1e9,
      end: phase.start + (start + length) / 1e9,
      size,
    })),
  );
  const repeats = phases.some((phase) => phase.repeats > 1);
  const isPart = repeats || chunk !== undefined;
  return {
    label: "Timeline of compute, exposed communication and the network",
    rows: spans.some((span) => span.row === ROWS.length - 1) ? ROWS : ROWS.slice(0, -1),
    rowHeight: 43,
    phases: placed,
    spans,
    total: clock,
    looks: [...new Set(spans.map((span) => span.look))].sort((a, b) => a.row - b.row),
    clock: (unit) =>
      isPart ? `Each phase once (${unit}), of a ${seconds(step_seconds)} step` : `Time (${unit})`,
    stretches: [[isPart ? "Each phase once" : "The whole step", 0, clock], ...stretches(placed, spans)],
    words: spanWords,
    caption: [
      "“Blocking” and “Exposed” are communication that delays the step; “Network” runs beside compute.",
      repeats && " Passes that repeat are drawn once.",
    ],
  };
}

/** Stretches to jump to: each phase, and within it the layer in the middle. */
function stretches(phases, spans) {
  const found = [];
  for (const phase of phases) {
    const inLayers = spans.filter(
      (span) =>
        span.phase === phase && span.lane === "compute" && span.layer && !PURPOSES[`compute ${span.what}`],
    );
    const layer = inLayers[inLayers.length >> 1]?.layer;
    const own = inLayers.filter((span) => span.layer === layer);
    found.push([capital(phase.name), phase.start, phase.end]);
    if (layer) found.push([`${capital(phase.name)} of ${layer}`, own[0].start, own.at(-1).end]);
  }
  return found;
}

function spanWords(span) {
  const what = span.kind
    ? `${collective(span.kind)} of ${bytes(span.size)} over ${axes(span.axes)}`
    : (PURPOSES[`${span.lane} ${span.what}`] ?? (span.lane === "compute" && span.op));
  const details = [
    what,
    span.module && `${span.lane === "background" ? "for" : "in"} ${span.module}`,
    `(${span.phase.name})`,
    span.overlapped && "· the rest of it runs beside a product",
  ];
  return [
    el("strong", {}, `${span.look.name}, ${seconds(span.end - span.start)}`),
    `: ${details.filter(Boolean).join(" ")}`,
  ];
}
