// A pipeline's schedule as the timeline shows it: a row for each stage, with its turns and the waits between them.
import { el } from "../core/dom.js";
import { bytes, capital, seconds, sum, whole } from "../core/format.js";
import { timeKind } from "./bars.js";

const WAITING = { ...timeKind("exposed_seconds"), hatched: false };
const LOOKS = {
  forward: { name: "Forward", colour: "blue" },
  backward: { name: "Backward", colour: "green" },
  transfer: { name: "Receiving from a neighbour", colour: "red" },
  gather: WAITING,
  reduction: WAITING,
  "tied gradients": WAITING,
  optimizer: timeKind("optimizer_seconds"),
  bubble: { ...timeKind("bubble_seconds"), hatched: false, thin: true },
};
const PALE = {
  forward: { ...LOOKS.forward, pale: true },
  backward: { ...LOOKS.backward, pale: true },
};
const ONCE_A_STEP = {
  gather: "gathering the weights that stay for the step",
  reduction: "reducing the step's gradients",
  "tied gradients": "summing the gradients of weights that several stages hold",
  optimizer: "updating the weights",
};
const ROUNDING = 10; // nanoseconds

export const isTurn = (phase) => Object.hasOwn(PALE, phase.name);

/** Each stage's `{ phase, pass, start, end }` in whole nanoseconds. One with no phase is a wait for other stages. */
export function stageRuns({ phases, pipeline }) {
  const lengths = phases.map((phase) => Math.round(1e9 * phase.seconds));
  const total = Math.max(...pipeline.stages.map(({ runs }) => runs.at(-1)[2] + lengths[runs.at(-1)[0]]));
  return pipeline.stages.map(({ runs }) => {
    let clock = 0;
    const wait = (end) => (end - clock > ROUNDING ? [{ start: clock, end }] : []);
    const found = runs.flatMap(([index, pass, from]) => {
      const [before, start] = [wait(from), Math.max(from, clock)];
      clock = Math.max(from + lengths[index], start);
      return [...before, { phase: phases[index], pass, start, end: clock }];
    });
    return [...found, ...wait(total)];
  });
}

export function laidOutSchedule(replay) {
  const stages = replay.pipeline.stages.length;
  const sends = (phase) => phase.spans.filter(([activity]) => replay.activities[activity].kind === "send");
  const received = new Map(
    replay.phases.map((phase) => [
      phase,
      [3, 4].map((field) => sum(sends(phase).map((span) => span[field]))),
    ]),
  );
  const spans = stageRuns(replay).flatMap((runs, row) =>
    runs.flatMap(({ phase, pass, start, end }) => {
      const span = (look, from, to, more) => ({
        look,
        row,
        phase,
        pass,
        start: from / 1e9,
        end: to / 1e9,
        ...more,
      });
      if (!phase || !isTurn(phase)) return [span(LOOKS[phase?.name ?? "bubble"], start, end)];
      const [length, size] = received.get(phase);
      const look = (Math.floor(phase.chunk / stages) % 2 ? PALE : LOOKS)[phase.name];
      const turn = span(look, start + length, end, { label: String(pass) });
      return length ? [span(LOOKS.transfer, start, start + length, { size }), turn] : [turn];
    }),
  );
  const total = spans.reduce((most, span) => Math.max(most, span.end), 0);
  const used = new Set(spans.map((span) => span.look));
  const { passes, skipped_seconds: skipped } = replay.pipeline;
  const first = spans.filter((span) => span.row === 0 && span.label);
  const turned = spans.filter((span) => span.phase?.name === "backward" && span.pass === 0); // frozen stages have none
  const filled = Math.max(...turned.map((span) => span.end));
  const draining = first.findLast((span) => span.phase.name === "forward").start;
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

function words({ look, row, phase, pass, start, end, size }) {
  const what = !phase
    ? "a bubble"
    : isTurn(phase)
      ? `${size ? `${bytes(size)} for the ${phase.name} of ` : ""}pass ${pass} through chunk ${phase.chunk}`
      : ONCE_A_STEP[phase.name];
  return [el("strong", {}, `${capital(look.name)}, ${seconds(end - start)}`), `: ${what}, on stage ${row}`];
}
