// What a calibration found: how well the cost model now fits, and the cluster to plan with.
import { send } from "../core/api.js";
import { aside, button, el, facts, fill, link, note, view } from "../core/dom.js";
import { copyButton, download } from "../core/files.js";
import { bandwidth, capital, percent, seconds, whole } from "../core/format.js";
import { fieldProblem, onSubmit } from "../core/forms.js";
import { at } from "../core/given.js";
import { worded } from "../core/messages.js";
import { table } from "../core/table.js";

export function calibrationResult({ cluster, fits, notes }) {
  const ui = view("calibration");
  const number = (name, key, format) => ({ name, kind: "number", cell: (fit) => format(fit[key]) });
  const columns = [
    { name: "Fitted to", cell: (fit) => capital(fit.what) },
    number("Timings", "timings", whole),
    number("Median error before", "error_before", percent),
    number("After", "error", percent),
  ];
  fill(ui.fits, fits.length ? table(columns, fits) : aside("There were no timings to fit."));
  fill(
    ui.notes,
    notes.map((text) => note(null, null, worded(text))),
  );
  const level = (each) => [
    `${whole(each.size)} ${each.name}`,
    bandwidth(each.bandwidth),
    each.latency && `, ${typeof each.latency === "number" ? seconds(each.latency) : each.latency} latency`,
  ];
  const device = cluster.device.name ?? cluster.device.preset ?? cluster.device;
  fill(ui.facts, facts([typeof device === "string" && ["Device", device], ...cluster.levels.map(level)]));
  const text = `${JSON.stringify(cluster, null, 1)}\n`;
  fill(ui.file, text);
  fill(
    ui.actions,
    copyButton("Copy the cluster", text),
    button("Download cluster.json", () => download("cluster.json", text)),
  );
  onSubmit(ui.form, ui.outcome, async () => {
    const name = ui.form.elements.name.value.trim();
    if (!name) throw fieldProblem("name", "Give the cluster a name.");
    await send("PUT", at`v1/names/clusters/${name}`, { cluster });
    const form = `${at``}?${new URLSearchParams({ device: `saved:${name}` })}`;
    fill(ui.outcome, el("p", { role: "status" }, "Saved. ", link(form, `Plan on saved:${name}`)));
  });
  return ui.root;
}
