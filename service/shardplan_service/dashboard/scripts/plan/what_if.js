// What if?
import { get } from "../core/api.js";
import { el, fill, load, view } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { onSubmit, readOptions } from "../core/forms.js";
import { at } from "../core/given.js";
import { failure, planned } from "../core/jobs.js";
import { comparison } from "./comparison.js";

const DEGREES = ["replicate", "shard", "tp", "cp", "ulysses", "zero", "sp"];

/** Also gives `pin(parameter)` and `open(row)`, by which other sections start a question. */
export function whatIfSection(plan) {
  const ui = view("what-if");
  const { form } = ui;
  const { options } = plan;
  const degree = (key) =>
    el("input", {
      name: key,
      inputmode: "numeric",
      value: options.recipe?.[key],
      placeholder: plan.recipe && `now ${plan.recipe[key]}`,
    });
  fill(
    ui.degrees,
    DEGREES.map((key) => el("label", { class: "field" }, key, degree(key))),
  );
  const mesh = plan.mesh.shape.join("x");
  const now = {
    micro_batch: plan.micro_batch,
    recompute: plan.recompute,
    mesh,
    memory_limit: bytes(plan.memory.limit_bytes),
  };
  for (const [name, value] of Object.entries(now)) {
    form[name].placeholder = `now ${value}`;
    form[name].value = [options[name] ?? []].flat().join("x");
  }
  form.pins.value = Object.entries(options.pins ?? {})
    .map((pin) => pin.join("="))
    .join("\n");
  fill(
    ui.pinHint,
    `One a line, like *.q_proj.weight=S0,R. With no other mesh or degrees, their axes are this plan's (${mesh}).`,
  );

  async function compareWith(changes) {
    // A batch that was assumed could change with the micro-batch, and the two steps would not be the same work.
    const id = await planned(
      at`v1/plans/${plan.id}/variants`,
      { batch: plan.workload.batch, ...changes },
      ui.outcome,
    );
    await load(ui.outcome, "Comparing", async (say) =>
      comparison(plan, await get(at`v1/plans/${id}`), ["This plan", "What if"], say),
    );
    ui.outcome.focus({ preventScroll: true });
    ui.outcome.scrollIntoView();
  }

  onSubmit(form, ui.outcome, () => {
    const changes = readOptions(form);
    const fixed = DEGREES.filter((key) => form[key].value.trim());
    const recipe = fixed.map((key) => `${key}=${form[key].value.trim()}`).join(",");
    if (changes.pins && fixed.every((key) => Number(form[key].value) === plan.recipe?.[key]))
      changes.mesh ??= mesh;
    return compareWith({ ...changes, recompute: changes.recompute ?? "auto", recipe: recipe || null });
  });

  function pin({ name, layout, copies }) {
    const literal = name.replace(/[[*?]/g, "[$&]");
    const glob = copies > 1 ? literal.replace(/(?<=^|\.)\d+(?=\.|$)/g, "*") : literal;
    const others = form.pins.value.split("\n").filter((line) => line.trim() && !line.startsWith(`${glob}=`));
    form.pins.value = [...others, `${glob}=${layout}`].join("\n");
    ui.root.scrollIntoView();
    form.pins.focus({ preventScroll: true });
    form.pins.setSelectionRange(form.pins.value.length - layout.length, form.pins.value.length);
  }

  function open({ mesh, recipe, micro_batch, recompute }) {
    ui.root.scrollIntoView();
    const changes = { mesh: mesh ?? options.mesh ?? null, recipe, micro_batch, recompute };
    compareWith(changes).catch((error) => fill(ui.outcome, failure(error)));
  }

  return { root: ui.root, pin, open };
}
