// Following a job to its end, with its progress on show.
import { NO_WORKER, Problem, get, pause, send } from "./api.js";
import { el, fill, note, view } from "./dom.js";
import { seconds } from "./format.js";
import { at } from "./given.js";
import { worded } from "./messages.js";

export const ended = (job) => !["queued", "running"].includes(job.state);

/** Resolves to the job once it is done. A failed or cancelled one is thrown as a Problem. */
export async function follow(job, place, started = Date.now()) {
  const ui = view("progress");
  const url = at`v1/jobs/${job.id}`;
  ui.cancel.onclick = () =>
    send("DELETE", url).catch((error) => ui.root.append(note("bad", null, error.message)));
  fill(place, ui.root);
  ui.root.scrollIntoView({ block: "nearest" });
  try {
    while (!ended(job)) {
      show(ui, job, started);
      job = await get(`${url}?wait=0.4`).catch(async (error) => {
        if (![429, 502, 503, 504].includes(error.status)) throw error;
        await pause(1);
        return { ...job, stage: `${error.message} Trying again` };
      });
    }
  } finally {
    if (ui.root.parentNode === place) fill(place);
  }
  if (job.state === "done") return job;
  if (!job.error) throw new Problem({ title: "Cancelled", detail: "The job was stopped." });
  const title = job.error.cause === "no_fit" ? "Nothing fits" : "Failed";
  throw new Problem({ status: job.error.cause === "bad_input" ? 422 : 500, title, detail: job.error.detail });
}

function show(ui, job, started) {
  const stage = job.stage ? `${job.stage}…` : NO_WORKER;
  if (ui.stage.textContent !== stage) ui.stage.textContent = stage;
  ui.elapsed.textContent = `${Math.round((Date.now() - started) / 1000)} s`;
  ui.best.hidden = !job.best_seconds;
  if (!job.best_seconds) return;
  const floor =
    job.bound_seconds &&
    el("span", { class: "muted" }, ` No candidate searched can beat ${seconds(job.bound_seconds)}.`);
  fill(
    ui.best,
    "Best so far: ",
    el("strong", {}, seconds(job.best_seconds)),
    ` a step. ${job.best_summary}.`,
    floor,
  );
}

/** Sends a request for a plan, and resolves to the plan's id. */
export async function planned(url, body, place) {
  const reply = await send("POST", url, body);
  const answer = await reply.json();
  return reply.status === 202 ? (await follow(answer, place)).plan_id : answer.id;
}

export function failure(error) {
  if (error.name !== "Problem") console.error(error);
  const titled = ["Nothing fits", "Cancelled", "Failed"].includes(error.title);
  return note(error.title === "Cancelled" ? null : "bad", titled && `${error.title}.`, worded(error.message));
}
