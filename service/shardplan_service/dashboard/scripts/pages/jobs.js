// The list of jobs, and one job until it ends.
import { get, send } from "../core/api.js";
import { badge, button, el, fill, heading, link } from "../core/dom.js";
import { capital, moment, seconds } from "../core/format.js";
import { at } from "../core/given.js";
import { ended, failure, follow } from "../core/jobs.js";
import { calibrationResult } from "./calibration.js";
import { listPage, stateBadge } from "./listing.js";

const resultOf = (job) => `${at`plans/${job.plan_id}`}${job.kind === "validation" ? "#trust" : ""}`;

export function jobsPage() {
  const name = (job) => {
    const text = job.figures ? `Plan of ${job.figures.model}` : `${capital(job.kind)} ${job.id.slice(0, 8)}`;
    const best = job.best_seconds && `best so far ${seconds(job.best_seconds)}`;
    const detail =
      job.error?.detail ??
      job.figures?.summary ??
      job.report?.ran ??
      [job.stage, best].filter(Boolean).join(", ");
    return [link(at`jobs/${job.id}`, text), el("small", {}, detail)];
  };
  const state = (job) =>
    job.report?.ok === false
      ? badge("mismatch", "bad")
      : stateBadge(job.error?.cause === "no_fit" ? "no_fit" : job.state);
  return listPage({
    title: "Jobs",
    about: "Yours, newest first.",
    url: at`v1/jobs`,
    columns: (act) => [
      { name: "Job", cell: name },
      { name: "State", cell: state },
      { name: "Submitted", kind: "number", cell: (job) => moment(job.created_at) },
      {
        name: "Took",
        kind: "number",
        cell: (job) =>
          ended(job)
            ? seconds(job.ended_at - job.created_at)
            : button(
                "Cancel",
                act(() => send("DELETE", at`v1/jobs/${job.id}`)),
                "quiet",
              ),
      },
    ],
    nothing: ["You have no jobs. ", link(at``, "Ask for a plan"), " to start one."],
    live: true,
  });
}

export async function jobPage({ id }) {
  const job = await get(at`v1/jobs/${id}`);
  const place = el("div");
  follow(job, place, Math.min(Date.now(), 1000 * job.created_at)).then(
    (done) =>
      done.kind === "calibration"
        ? fill(place, calibrationResult(done.report))
        : done.plan_id
          ? location.replace(resultOf(done))
          : fill(place, el("p", {}, "It is done. Its answer went to the page or the program that asked.")),
    (error) => fill(place, failure(error)),
  );
  return el(
    "div",
    { class: "narrow stack" },
    heading(
      `${capital(job.kind)} job ${id.slice(0, 8)}`,
      `Submitted ${moment(job.created_at)}.`,
      !ended(job) && " If it succeeds, its result opens here.",
    ),
    place,
  );
}
