// Can I trust it?
import { send } from "../core/api.js";
import { aside, badge, el, facts, figure, fill, load, note, view } from "../core/dom.js";
import {
  axes,
  bytes,
  capital,
  change,
  collective,
  moment,
  percent,
  plural,
  seconds,
  spaced,
  whole,
} from "../core/format.js";
import { fixedWords } from "../core/format.js";
import { at, offline } from "../core/given.js";
import { ended, failure, follow } from "../core/jobs.js";
import { table } from "../core/table.js";
import { validationsOf } from "./findings.js";
import { stepRange } from "./overview.js";

export function trustSection(plan) {
  const ui = view("trust");
  fill(ui.facts, facts(certainties(plan)));
  if (offline) return ui.root;

  const refresh = () =>
    load(ui.reports, "Looking for validations", async () => {
      const jobs = await validationsOf(plan);
      const reported = jobs.filter(({ report }) => report && (report.digest ?? plan.digest) === plan.digest);
      const running = jobs.find((job) => !ended(job));
      fill(ui.answer, status(reported.map(({ report }) => report)));
      if (running) run(async () => running);
      return reported.map((job, n) => reportOf(job, n === 0));
    });

  async function run(start) {
    if (ui.validate.ariaDisabled) return;
    ui.validate.ariaDisabled = ui.dryRun.ariaDisabled = true; // `disabled` would drop the focus
    try {
      await follow(await start(), ui.outcome);
      await refresh();
    } catch (error) {
      fill(ui.outcome, failure(error));
    }
    ui.validate.ariaDisabled = ui.dryRun.ariaDisabled = null;
  }

  const submit = (body) => () =>
    run(async () => (await send("POST", at`v1/plans/${plan.id}/validations`, body)).json());
  ui.validate.onclick = submit({});
  ui.dryRun.onclick = submit({ dry_run: true });
  refresh();
  return ui.root;
}

/** By the newest report of each kind. */
function status(reports) {
  const [real, dry] = [true, false].map((wanted) => reports.find((report) => "backend" in report === wanted));
  const verdict = (tone, text) => el("span", { class: ["verdict", tone] }, text);
  const values = !real
    ? [verdict("warn", "Not validated yet."), " You have not run this plan on real ranks."]
    : real.ok
      ? [
          verdict("good", "Validated."),
          ` It matched the unsharded model on ${plural(real.ranks, `${real.backend} rank`)}${real.scaled ? ", scaled down" : ""}.`,
        ]
      : [verdict("bad", "Validation failed."), " Do not launch it; the report says why."];
  const memory =
    dry && (dry.ok ? " A dry run confirmed its memory." : [" ", verdict("bad", "The dry run failed.")]);
  return [values, memory];
}

function certainties(plan) {
  const range = stepRange(plan) ? [" Its range is ", stepRange(plan), "."] : " Its error is not known.";
  return [
    ["The step time", "A prediction, which no validation here measures.", range],
    ["The search", searchWords(plan)],
    ["Its decisions", el("code", {}, plan.digest)],
  ];
}

/** The solver's bound holds only among plans with what the request fixed. */
function searchWords(plan) {
  const { solver } = plan;
  const fixed = fixedWords(plan.options);
  const opening = (text) => (fixed ? `With ${fixed} fixed: ${text}` : capital(text));
  const [faster] = plan.baselines
    .filter((row) => row.fits && row.step_seconds < 0.9995 * plan.step_seconds)
    .sort((a, b) => a.step_seconds - b.step_seconds);
  return [
    plan.fits
      ? [
          opening("within "),
          figure(plan, "solver.gap", percent),
          ` of the best on its mesh. No ${fixed ? "such " : ""}candidate searched can beat `,
          figure(plan, "solver.bound_seconds", seconds),
          ".",
        ]
      : opening("this plan does not fit, so its time says nothing of the best one that does."),
    faster && ` ${faster.name} fits and is faster, at ${seconds(faster.step_seconds)}.`,
    (solver.timed_out || solver.interrupted) && " The search was cut short, so a faster plan may exist.",
  ];
}

function reportOf({ report, ended_at }, open) {
  const against = (name, key, format, part = report) =>
    part[key] && [
      name,
      `${format(part[key])}; predicted ${format(part[`predicted_${key}`])} (${change(part[key], part[`predicted_${key}`])})`,
    ];
  const errors = Object.entries(report.errors ?? {}).map(([name, error]) => [
    `Largest relative error, ${spaced(name)}`,
    error?.toExponential(1),
  ]);
  const columns = [
    {
      name: "Collective",
      cell: (row) =>
        `${"stage" in row ? `Stage ${row.stage}: ` : ""}${collective(row.kind)} over ${axes(row.axes)}`,
    },
    {
      name: "Calls",
      kind: "number",
      cell: (row) => `${whole(row.calls)}, predicted ${whole(row.predicted_calls)}`,
    },
    {
      name: "Buffers",
      kind: "number",
      cell: (row) => `${bytes(row.bytes)}, predicted ${bytes(row.predicted_bytes)}`,
    },
  ];
  const title = `${"backend" in report ? "On real ranks" : "Dry run"}, ${moment(ended_at)}`;
  return el(
    "details",
    { class: "report", open: open && "" },
    el("summary", {}, badge(report.ok ? "passed" : "failed", report.ok ? "good" : "bad"), title),
    el(
      "div",
      { class: "stack tight" },
      el("p", {}, `${capital(report.ran)}.`),
      report.failures?.map((text) => note("bad", null, text)),
      el(
        "dl",
        { class: "facts" },
        facts([
          ...errors,
          against("Peak tensors", "peak_bytes", bytes),
          ...(report.stages ?? []).map((each) =>
            against(`Of stage ${each.stage}`, "peak_bytes", bytes, each),
          ),
          against("Step", "step_seconds", seconds),
        ]),
      ),
      report.collectives?.length > 0 && table(columns, report.collectives),
      report.notes?.map((text) => aside(text)),
    ),
  );
}
