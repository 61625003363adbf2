// What is known about a plan beyond its JSON: asked of the server, or carried by a report.
import { ask, get } from "../core/api.js";
import { note } from "../core/dom.js";
import { bytes, seconds } from "../core/format.js";
import { at, given, offline } from "../core/given.js";

let replaying = null;

/** The simulator's step, span by span. Several sections share one request. */
export function replayOf(plan, say) {
  if (offline) return given.replay;
  replaying ??= ask(at`v1/plans/${plan.id}/replay`, say).catch((error) => {
    replaying = null;
    throw error;
  });
  return replaying;
}

/** A plan outlives the cost tables that it was made with, and then its replay no longer adds up to its figures. */
export function staleNote(plan, replay) {
  const differs =
    Math.abs(replay.step_seconds / plan.step_seconds - 1) > 1e-6 ||
    replay.peak_bytes !== plan.memory.peak_bytes;
  const now = `${seconds(replay.step_seconds)} and ${bytes(replay.peak_bytes)}`;
  return (
    differs &&
    note(
      "warn",
      null,
      `This chart is from the installed cost model, which gives this plan ${now}. The other figures are as it was saved.`,
    )
  );
}

export const explanationOf = (plan, name, say) =>
  offline
    ? given.explanations.find(({ names }) => names.includes(name))
    : ask(at`v1/plans/${plan.id}/explanation?module=${name}`, say);

export const comparisonOf = (a, b, say) => ask(at`v1/plans/${a.id}/comparison/${b.id}`, say);

export const exportsOf = (plan, say) => (offline ? given.exports : ask(at`v1/plans/${plan.id}/exports`, say));

export const validationsOf = async (plan) => (await get(at`v1/plans/${plan.id}/validations?limit=20`)).items;
