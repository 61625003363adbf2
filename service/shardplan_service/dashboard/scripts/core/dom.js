// Every node is made here or cloned from a template. Strings only ever become text, never markup.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function el(tag, properties, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (value === undefined || value === null || value === false) continue;
    if (name === "style") Object.entries(value).forEach((pair) => node.style.setProperty(...pair));
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, name === "class" ? present([value]).join(" ") : value);
  }
  node.append(...present(children));
  return node;
}

/** If that removes what had the focus, the node takes it, so that the keyboard keeps its place. */
export function fill(node, ...children) {
  const hadFocus = node.contains(document.activeElement);
  node.replaceChildren(...present(children));
  if (hadFocus && !node.contains(document.activeElement)) focusOn(node);
}

export function focusOn(node) {
  if (!node.hasAttribute("tabindex")) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

/** A copy of a template in markup/: its `root`, and each element by its data-slot. */
export function view(name) {
  const root = document.importNode(document.getElementById(`view-${name}`).content.firstElementChild, true);
  const slots = [...root.querySelectorAll("[data-slot]")].map((node) => [node.dataset.slot, node]);
  return { root, ...Object.fromEntries(slots) };
}

/** A long name may wrap after any dot or comma. */
export const dotted = (text) => text.split(/(?<=[.,])/).map((part, n) => [n > 0 && el("wbr"), part]);

export const code = (text) => el("code", {}, dotted(text));
export const link = (href, ...children) => el("a", { href }, children);
export const badge = (text, tone) => el("span", { class: ["badge", tone] }, text);
export const empty = (...children) => el("p", { class: "empty" }, children);
export const aside = (...children) => el("p", { class: "muted small" }, children);
export const button = (text, onclick, kind) => el("button", { type: "button", class: kind, onclick }, text);
export const facts = (pairs) =>
  pairs.filter(Boolean).map(([name, ...value]) => [el("dt", {}, name), el("dd", {}, value)]);

export function note(tone, title, ...children) {
  const role = tone === "bad" && "alert";
  return el("div", { class: ["note", tone], role }, title && [el("strong", {}, title), " "], children);
}

/** A number of the plan's JSON, with its path and exact value kept beside its rounded text. */
export function figure(plan, path, format) {
  const value = path.split(".").reduce((part, key) => part[key], plan);
  return el("data", { value, "data-figure": path, title: `${path}: ${value}` }, format(value));
}

export function heading(title, ...below) {
  document.title = `${title} · shardplan`;
  return el("header", {}, el("h1", {}, title), below.length > 0 && el("p", { class: "muted" }, below));
}

/** Buttons of which one is pressed. `choose` is called at once with the first choice. */
export function choices(label, options, choose, first = options[0][0]) {
  const buttons = options.map(([value, text]) => button(text, () => pick(value)));
  function pick(value) {
    buttons.forEach((each, n) => (each.ariaPressed = options[n][0] === value));
    choose(value);
  }
  pick(first);
  return el("div", { class: "choices", role: "group", "aria-label": label }, buttons);
}

const latest = new WeakMap();

/** Shows a spinner, then what `make` gives, or else its error. Only the newest call on a node counts. */
export async function load(node, waiting, make) {
  const spinner = el("p", { class: "loading", role: "status" }, `${waiting}…`);
  latest.set(node, spinner);
  fill(node, spinner);
  let made;
  try {
    made = await make((text) => (spinner.textContent = text));
  } catch (error) {
    if (error.name !== "Problem") console.error(error);
    const mayPass = ![404, 422].includes(error.status);
    made = note(
      "bad",
      null,
      error.message,
      " ",
      mayPass && button("Try again", () => load(node, waiting, make), "quiet"),
    );
  }
  if (latest.get(node) === spinner) fill(node, made);
}
