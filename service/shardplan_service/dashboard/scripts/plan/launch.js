// How do I launch it?
import { aside, button, choices, code, el, fill, load, note, view } from "../core/dom.js";
import { copyButton, download } from "../core/files.js";
import { fixedWords, plural } from "../core/format.js";
import { at, offline } from "../core/given.js";
import { failure, planned } from "../core/jobs.js";
import { worded } from "../core/messages.js";
import { product } from "../drawings/geometry.js";
import { exportsOf, replayOf } from "./findings.js";

/** The options that narrow a search, each with the value that frees it. */
const FREED = {
  recipe: null,
  mesh: null,
  stages: null,
  interleave: null,
  schedule: "auto",
  offload: "auto",
  pins: null,
};

export function launchSection(plan) {
  const ui = view("launch");
  load(ui.launchers, "Writing the configs", async (say) => {
    await Promise.allSettled([replayOf(plan, say)]); // a worker answers one at a time, and the charts come first
    const exports = await exportsOf(plan, say);
    const options = [
      [null, "shardplan"],
      ...exports.map((each) => [each, each.refusal ? `${each.launcher} ✕` : each.launcher]),
    ];
    const show = (chosen) => {
      if (!chosen) return fill(ui.files, ownRuntime(plan));
      const offer =
        !offline &&
        chosen.plannable &&
        chosen.launcher !== plan.options.launcher &&
        planFor(plan, chosen.launcher);
      return fill(
        ui.files,
        chosen.refusal ? note("warn", null, worded(chosen.refusal)) : files(chosen),
        offer,
      );
    };
    return choices(
      "Launcher",
      options,
      show,
      exports.find((each) => each.launcher === plan.options.launcher),
    );
  });
  return ui.root;
}

function ownRuntime(plan) {
  const ui = view("runtime");
  fill(ui.ranks, plural(product(plan.mesh.shape), "rank"));
  (plan.options.inference ? ui.training : ui.inference).remove();
  fill(ui.copy, copyButton("Copy the code", ui.code.textContent));
  return ui.root;
}

function files({ launcher, version, config_name, files, notes }) {
  const [actions, text] = [el("div", { class: "row" }), el("pre", { tabindex: 0, role: "region" })];
  function show(name) {
    fill(
      actions,
      copyButton(`Copy ${name}`, files[name]),
      button("Download", () => download(name, files[name])),
    );
    fill(text, files[name]);
    Object.assign(text, { ariaLabel: name, scrollTop: 0 });
  }
  const names = choices(
    "File",
    Object.keys(files).map((name) => [name, name]),
    show,
    config_name,
  );
  const cautions =
    notes.length > 0 &&
    note(
      "warn",
      null,
      el(
        "ul",
        {},
        notes.map((each) =>
          el("li", {}, offline ? each : each.replace(/plan with --for \w+/, "use the button below")),
        ),
      ),
    );
  return [
    cautions,
    el("div", { class: "row spread" }, names, actions),
    text,
    aside("Written for ", code(`${launcher} ${version}`), "."),
  ];
}

function planFor(plan, launcher) {
  const outcome = el("div");
  const replan = async () => {
    try {
      const id = await planned(
        at`v1/plans/${plan.id}/variants`,
        { launcher, batch: plan.workload.batch, ...FREED },
        outcome,
      );
      location.assign(`${at`plans/${id}`}#launch`);
    } catch (error) {
      fill(outcome, failure(error));
    }
  };
  const dropped = fixedWords(Object.fromEntries(Object.keys(FREED).map((name) => [name, plan.options[name]])));
  const offer = button(`Find the best plan for ${launcher}`, replan);
  return [
    el("div", { class: "row" }, offer, dropped && aside(`That search drops this plan's ${dropped}.`)),
    outcome,
  ];
}
