// The step in the Trace Event Format, which Perfetto opens.
import { collective } from "../core/format.js";
import { isTurn, stageRuns } from "./schedule.js";

const THREADS = ["Phases", "Compute", "Exposed communication", "Network", "Host link", "Network, once a step"];
const THREAD_OF = { blocking: 2, exposed: 2, background: 3, "to the host": 4, "from the host": 4, step: 5 };
/** After those, a stage has a thread for each stage from which it receives in the background. */
const threadName = (tid) => THREADS[tid] ?? `From stage ${tid - THREADS.length}`;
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
  const name = ({ phase, wait, pass }) => {
    if (wait) return `waiting for the ${wait.name}, chunk ${wait.chunk}`;
    return phase ? `${phase.name}${isTurn(phase) ? ` ${pass}` : ""}, chunk ${phase.chunk}` : "bubble";
  };
  return stageRuns(replay)
    .flatMap((runs, stage) => runs.map((run) => ({ ...run, stage, name: name(run) })))
    .sort((a, b) => a.start - b.start);
}

/** What a stage's actions leave running: it goes on while other actions run, or none. */
function backgroundEvents({ transfers, collectives }, pid, phases) {
  const event = (name, tid, start, end, args) => {
    return { ph: "X", name, pid, tid, ts: start / 1000, dur: (end - start) / 1000, cat: "background", args };
  };
  return [
    ...transfers.map(([index, pass, start, end]) => {
      const { name, chunk, sender, received_bytes: bytes } = phases[index];
      return event(`for ${name} ${pass}, chunk ${chunk}`, THREADS.length + sender, start, end, { bytes });
    }),
    ...collectives.map(({ name, chunk, start, end }) =>
      event(`${name}, chunk ${chunk}`, THREAD_OF.step, start, end),
    ),
  ];
}

/** A process for each stage. Once it is large, a phase that it has shown already is a single slice. */
export function perfettoTrace(replay) {
  const { activities, operators, pipeline } = replay;
  const named = (kind, pid, tid, name) => ({ ph: "M", name: `${kind}_name`, pid, tid, args: { name } });
  const events = (pipeline?.stages ?? []).flatMap((stage, pid) => [
    named("process", pid, 0, `Stage ${pid}`),
    ...backgroundEvents(stage, pid, replay.phases),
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
    if (run.wait) slice(run.name, THREAD_OF.exposed, 0, run.end - run.start, { cat: "exposed" });
    if (!run.phase || (shown.has(run.phase) && events.length > MOST_EVENTS)) continue;
    shown.add(run.phase);
    for (const [activity, operator, start, length, bytes] of run.phase.spans) {
      const [{ lane, what, kind, axes }, { op, module }] = [activities[activity], operators[operator]];
      if (lane === "background" && run.phase.name.startsWith("start of")) continue; // see backgroundEvents
      const name = kind
        ? `${collective(kind)} of ${what}`
        : lane === "compute" && !what
          ? op
          : `${lane} ${what}`.trim();
      const thread = THREAD_OF[what] ?? THREAD_OF[lane] ?? 1;
      slice(name, thread, start, Math.max(Math.min(length, run.end - run.start - start), 0), {
        cat: lane,
        args: kind ? { module, axes, bytes } : { module, op },
      });
    }
  }
  const threads = new Map(events.map(({ pid, tid }) => [`${pid} ${tid}`, [pid, tid]]));
  const names = [...threads.values()].map(([pid, tid]) => named("thread", pid, tid, threadName(tid)));
  return { displayTimeUnit: "ms", traceEvents: [...names, ...events] };
}
