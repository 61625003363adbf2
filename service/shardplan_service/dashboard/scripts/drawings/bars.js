// Stacked bars of a plan's memory and time, and the colour of each part.
import { el, figure } from "../core/dom.js";
import { bytes, capital, seconds, spaced } from "../core/format.js";

const MEMORY_COLOURS = {
  weights: "blue",
  gradients: "sky",
  optimizer: "pink",
  gathered_weights: "green",
  activations: "orange",
  transients: "yellow",
};

const TIME_PARTS = {
  compute_seconds: { name: "Compute", colour: "blue" },
  blocking_seconds: { name: "Blocking collectives", colour: "red", hatched: true },
  exposed_seconds: { name: "Waiting for weights and gradients", colour: "orange", hatched: true },
  host_seconds: { name: "Waiting for the host", colour: "grey", hatched: true },
  bubble_seconds: { name: "Waiting for other stages", colour: "sky", hatched: true },
  optimizer_seconds: { name: "Optimizer", colour: "pink" },
};

export const memoryKind = (kind) => ({ name: capital(spaced(kind)), colour: MEMORY_COLOURS[kind] ?? "red" });

export const timeKind = (key) =>
  TIME_PARTS[key] ?? { name: capital(spaced(key.replace("_seconds", ""))), colour: "grey" };

export function memoryParts(plan) {
  const part = (path, value, look) => ({ ...look, value, label: figure(plan, `memory.${path}`, bytes) });
  const kinds = Object.entries(plan.memory.breakdown).map(([kind, value]) =>
    part(`breakdown.${kind}`, value, memoryKind(kind)),
  );
  const reserve = part("reserve_bytes", plan.memory.reserve_bytes, {
    name: "Reserve",
    colour: "grey",
    hatched: true,
  });
  return [...kinds, reserve].filter(({ value }) => value > 0);
}

export function timeParts(plan) {
  return Object.entries(plan.time)
    .map(([key, value]) => ({ ...timeKind(key), value, label: figure(plan, `time.${key}`, seconds) }))
    .filter(({ value }) => value > 0);
}

const painted = (part, kind, style = {}) =>
  el("span", {
    class: [kind, part.hatched && "hatched"],
    title: part.name,
    style: { "--colour": `var(--${part.colour})`, ...style },
  });

export const swatch = (part) => painted(part, "swatch");

/** The whole width stands for `scale`. The legend, or the text beside it, tells a screen reader the same. */
export function bar(parts, scale, { kind, limit } = {}) {
  const share = (value) => `${(100 * value) / scale}%`;
  const node = el("div", { class: ["bar", kind], "aria-hidden": "true" });
  node.append(...parts.map((part) => painted(part, null, { width: share(part.value) })));
  if (limit) {
    const early = limit < scale / 2;
    const style = early ? { left: share(limit) } : { right: share(scale - limit) };
    node.classList.add("limited");
    node.append(el("div", { class: ["limit", early && "early"], style }, `Limit ${bytes(limit)}`));
  }
  return node;
}

export const legend = (parts) =>
  el(
    "ul",
    { class: "legend" },
    parts.map((part) => el("li", {}, swatch(part), part.name, " ", part.label)),
  );
