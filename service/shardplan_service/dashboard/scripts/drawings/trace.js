// The step in the Trace Event Format, which Perfetto opens.
import { collective } from "../core/format.js";
import { isTurn, stageRuns } from "./schedule.js";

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

/** `{ stage, name, phase, start, end }` in whole nanoseconds, so that neighbours never overlap. */
function runsOf(replay) {
  let clock = 0;
  if (!replay.pipeline)
    return inOrder(replay.phases).map((phase) => {
      const start = clock;
      return { stage: 0, name: phase.name, phase, start, end: (clock += Math.round(1e9 * phase.seconds)) };
    });
  const name = ({ phase, pass }) =>
    phase ? `${phase.name}${isTurn(phase) ? ` ${pass}` : ""}, chunk ${phase.chunk}` : "bubble";
  return stageRuns(replay)
    .flatMap((runs, stage) => runs.map((run) => ({ ...run, stage, name: name(run) })))
    .sort((a, b) => a.start - b.start);
}

/** A process for each stage. Once it is large, a phase that it has shown already is a single slice. */
export function perfettoTrace(replay) {
  const { activities, operators, pipeline } = replay;
  const named = (kind, pid, tid, name) => ({ ph: "M", name: `${kind}_name`, pid, tid, args: { name } });
  const events = (pipeline?.stages ?? [null]).flatMap((stage, pid) => [
    ...(stage ? [named("process", pid, 0, `Stage ${pid}`)] : []),
    ...THREADS.map((name, tid) => named("thread", pid, tid, name)),
  ]);
  const shown = new Set();
  for (const run of runsOf(replay)) {
    const slice = (name, tid, start, length, more) =>
      events.push({
        ph: "X",
        name,
        pid: run.stage,
        tid,
        ts: (run.start + start) / 1000,
        dur: length / 1000,
        ...more,
      });
    slice(run.name, 0, 0, run.end - run.start);
    if (!run.phase || (shown.has(run.phase) && events.length > MOST_EVENTS)) continue;
    shown.add(run.phase);
    for (const [activity, operator, start, length, bytes] of run.phase.spans) {
      const [{ lane, what, kind, axes }, { op, module }] = [activities[activity], operators[operator]];
      const name = kind
        ? `${collective(kind)} of ${what}`
        : lane === "compute" && !what
          ? op
          : `${lane} ${what}`.trim();
      slice(name, THREAD_OF[lane] ?? 1, start, Math.max(Math.min(length, run.end - run.start - start), 0), {
        cat: lane,
        args: kind ? { module, axes, bytes } : { module, op },
      });
    }
  }
  return { displayTimeUnit: "ms", traceEvents: events };
}
