// The step in the Trace Event Format, which Perfetto opens.
import { collective } from "../core/format.js";

const THREADS = ["Phases", "Compute", "Exposed communication", "Network"];
const THREAD_OF = { blocking: 2, exposed: 2, background: 3 };
const MOST_EVENTS = 200_000;

/** The phases as they run. Neighbours that repeat take turns, as a pass's backward and the next one's forward do. */
function inOrder(phases) {
  const first = phases.findIndex(({ repeats }) => repeats > 1);
  if (first < 0) return phases;
  const loop = phases.filter(({ repeats }) => repeats > 1);
  const turns = Array.from({ length: Math.max(...loop.map(({ repeats }) => repeats)) }, (_, turn) =>
    loop.filter(({ repeats }) => turn < repeats),
  );
  return [
    ...phases.slice(0, first),
    ...turns.flat(),
    ...phases.slice(first).filter(({ repeats }) => repeats === 1),
  ];
}

/** It is as long as the step. Once it is large, a phase that it has shown already is a single slice. */
export function perfettoTrace({ phases, activities, operators }) {
  const events = THREADS.map((name, tid) => ({ ph: "M", name: "thread_name", pid: 0, tid, args: { name } }));
  const slice = (name, tid, start, length, more) =>
    events.push({ ph: "X", name, pid: 0, tid, ts: start / 1000, dur: length / 1000, ...more });
  const shown = new Set();
  let clock = 0; // in whole nanoseconds, so that neighbours never overlap
  for (const phase of inOrder(phases)) {
    const whole = Math.round(1e9 * phase.seconds);
    slice(phase.name, 0, clock, whole);
    for (const [activity, operator, start, length, bytes] of shown.has(phase) && events.length > MOST_EVENTS
      ? []
      : phase.spans) {
      const [{ lane, what, kind, axes }, { op, module }] = [activities[activity], operators[operator]];
      const name = kind
        ? `${collective(kind)} of ${what}`
        : lane === "compute" && !what
          ? op
          : `${lane} ${what}`.trim();
      slice(name, THREAD_OF[lane] ?? 1, clock + start, length, {
        cat: lane,
        args: kind ? { module, axes, bytes } : { module, op },
      });
    }
    shown.add(phase);
    clock += whole;
  }
  return { displayTimeUnit: "ms", traceEvents: events };
}
