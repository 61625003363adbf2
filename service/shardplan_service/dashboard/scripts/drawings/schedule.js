// A pipeline's schedule as the timeline shows it: a row for each stage, with its turns and the waits between them.
import { el } from "../core/dom.js";
import { bytes, capital, seconds, sum, whole } from "../core/format.js";
import { timeKind } from "./bars.js";

const WAITING = { ...timeKind("exposed_seconds"), hatched: false };
const STARTING = { name: "Converting weights and gradients", colour: "grey" };
const LOOKS = {
  "counting forwards": { name: "Counting forwards", colour: "sky" },
  forward: { name: "Forward", colour: "blue" },
  backward: { name: "Backward", colour: "green" },
  "weight gradients": { name: "Weight gradients", colour: "yellow", light: true },
  transfer: { name: "Receiving from a neighbour", colour: "red" },
  "start of gather": STARTING,
  "start of reduction": STARTING,
  gather: WAITING,
  reduction: WAITING,
  "tied gradients": WAITING,
  optimizer: timeKind("optimizer_seconds"),
  bubble: { ...timeKind("bubble_seconds"), hatched: false, thin: true },
  arriving: { name: "Receiving in the background (below)", colour: "red", side: 1 },
  travelling: { name: "Gathering or reducing in the background (above)", colour: "orange", side: -1 },
};
const PALE = Object.fromEntries(
  ["forward", "backward", "weight gradients"].map((name) => [name, { ...LOOKS[name], pale: true }]),
);
const ONCE_A_STEP = {
  "counting forwards": "counting each expert's tokens for the balancing loss",
  "start of gather": "starting to gather the weights that stay for the step",
  gather: "gathering the weights that stay for the step",
  "start of reduction": "starting to reduce the step's gradients",
  reduction: "reducing the step's gradients",
  "tied gradients": "summing the gradients of weights that several stages hold",
  optimizer: "updating the weights",
};
const ROUNDING = 10; // nanoseconds

/** The first forward and the last backward are drawn as any other. */
const kindOf = (phase) => phase?.name.replace(/^(first|last) /, "");
export const isTurn = (phase) => Object.hasOwn(PALE, kindOf(phase));

/**
 * Each stage's `{ phase, pass, start, end }` in whole nanoseconds. One with a `wait` in place of a phase waits for a
 * gather or a reduction in the background, and one with neither for other stages.
 */
export function stageRuns({ phases, pipeline }) {
  const busy = pipeline.stages.map(({ runs, waits }) =>
    [
      ...runs.map(([index, pass, start]) => {
        const phase = phases[index];
        return { phase, pass, start, end: start + Math.round(1e9 * phase.seconds) };
      }),
      ...waits.map((wait) => ({ wait, start: wait.start, end: wait.end })),
    ]
      .filter(({ start, end }) => end > start)
      .sort((a, b) => a.start - b.start),
  );
  const total = Math.max(...busy.map((own) => own.at(-1)?.end ?? 0));
  return busy.map((own) => {
    let clock = 0;
    const idle = (end) => (end - clock > ROUNDING ? [{ start: clock, end }] : []);
    const found = own.flatMap((run) => {
      const [before, start] = [idle(run.start), Math.max(run.start, clock)];
      clock = Math.max(run.end, start);
      return [...before, { ...run, start, end: clock }];
    });
    return [...found, ...idle(total)];
  });
}

function stageSpans(replay, runs, row, blockedFor) {
  const { stages } = replay.pipeline;
  const span = (look, start, end, more) => ({ look, row, start: start / 1e9, end: end / 1e9, ...more });
  const own = runs.flatMap(({ phase, wait, pass, start, end }) => {
    if (wait) return [span(WAITING, start, end, { phase: wait })];
    if (!phase || !isTurn(phase)) return [span(LOOKS[phase?.name ?? "bubble"], start, end, { phase })];
    const look = (Math.floor(phase.chunk / stages.length) % 2 ? PALE : LOOKS)[kindOf(phase)];
    const arrival = start + blockedFor.get(phase);
    const turn = span(look, arrival, end, { phase, pass, label: String(pass) });
    return arrival > start ? [span(LOOKS.transfer, start, arrival, { phase, pass }), turn] : [turn];
  });
  const { transfers, collectives } = stages[row];
  return [
    ...own,
    ...transfers.map(([n, pass, ...ends]) => span(LOOKS.arriving, ...ends, { phase: replay.phases[n], pass })),
    ...collectives.map((phase) => span(LOOKS.travelling, phase.start, phase.end, { phase })),
  ];
}

export function laidOutSchedule(replay) {
  const stages = replay.pipeline.stages.length;
  const sends = (phase) => phase.spans.filter(([activity]) => replay.activities[activity].kind === "send");
  const blockedFor = new Map(replay.phases.map((phase) => [phase, sum(sends(phase).map((span) => span[3]))]));
  const spans = stageRuns(replay).flatMap((runs, row) => stageSpans(replay, runs, row, blockedFor));
  const total = spans.reduce((most, span) => Math.max(most, span.end), 0);
  const used = new Set(spans.map((span) => span.look));
  const { passes, skipped_seconds: skipped } = replay.pipeline;
  const first = spans.filter((span) => span.row === 0 && span.label);
  const turned = spans.filter((span) => kindOf(span.phase) === "backward" && span.pass === 0); // frozen stages have none
  const filled = Math.max(...turned.map((span) => span.end));
  const draining = first.findLast((span) => kindOf(span.phase) === "forward").start;
  const steady = [(total - filled / 2) / 2, (total + filled / 2) / 2];
  return {
    label: "The pipeline's schedule, with a row for each stage",
    rows: Array.from({ length: stages }, (_, stage) => `Stage ${stage}`),
    rowHeight: stages > 8 ? 16 : 32,
    phases: [],
    spans,
    total,
    looks: [...new Set([...Object.values(LOOKS), ...Object.values(PALE)])].filter((look) => used.has(look)),
    clock: (unit) =>
      skipped
        ? `${whole(passes)} passes (${unit}), of a ${seconds(replay.step_seconds)} step`
        : `Time (${unit})`,
    stretches: [
      [skipped ? `${whole(passes)} passes` : "The whole step", 0, total],
      ["Filling", 0, filled],
      ...(filled < draining ? [["The steady state", ...steady]] : []),
      ["Draining", draining, total],
    ],
    words,
    caption: [
      "Numbers are the passes; zoom in to see them. A turn includes its chunk's own collectives.",
      replay.phases.some((phase) => phase.chunk >= stages) && " Every second chunk of a stage is fainter.",
      skipped > 0 &&
        ` This and the trace have ${whole(passes)} of the passes. The others lengthen the steady state by ${seconds(skipped)}.`,
    ],
  };
}

function words({ look, row, phase, pass, start, end }) {
  const isTransfer = look === LOOKS.transfer || look === LOOKS.arriving;
  const what = !phase
    ? "a bubble"
    : isTurn(phase)
      ? `pass ${pass} through chunk ${phase.chunk}`
      : `${ONCE_A_STEP[phase.name]}, for chunk ${phase.chunk}`;
  return [
    el("strong", {}, `${capital(look.name.replace(/ \(.*/, ""))}, ${seconds(end - start)}`),
    ": ",
    isTransfer && `${bytes(phase.received_bytes ?? 0)} for the ${kindOf(phase)} of `,
    `${what}, on stage ${row}`,
  ];
}
