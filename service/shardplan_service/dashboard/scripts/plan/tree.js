// The module tree, from the parameters' names. Numbered siblings that are sharded alike fold into one.
import { badge, code, el } from "../core/dom.js";
import { count, numbering, shape, spelled, sum } from "../core/format.js";
import { product } from "../drawings/geometry.js";

const MOST_OPEN_ROWS = 60;

function grow(parameters) {
  const root = { children: new Map() };
  for (const [name, parameter] of parameters) {
    let node = root;
    for (const part of name.split(".")) {
      if (!node.children.has(part)) node.children.set(part, { label: part, children: new Map() });
      node = node.children.get(part);
    }
    node.parameter = { ...parameter, name };
  }
  return root;
}

/** Gives `{ label, keys, copies, elements, parameter, children, signature }`. Equal signatures are sharded alike. */
function fold({ label, parameter, children }) {
  const alike = Map.groupBy([...children.values()].map(fold), (child) =>
    /^\d+$/.test(child.key) ? child.signature : child,
  );
  const folded = [...alike.values()].map((group) => {
    const [first] = group;
    const keys = group.map(({ key }) => key);
    return {
      ...first,
      keys,
      copies: group.length,
      label: (group.length > 1 ? numbering(keys) : first.key) + first.tail,
    };
  });
  const own = parameter && [parameter.shape, parameter.layout, parameter.compute_layout, parameter.zero];
  const signature =
    JSON.stringify(own ?? null) +
    folded.map((child) => `${child.keys}${child.tail}(${child.signature})`).join();
  const elements = sum([
    parameter ? product(parameter.shape) : 0,
    ...folded.map((child) => child.copies * child.elements),
  ]);
  const [only] = folded;
  const joins = label !== undefined && !parameter && folded.length === 1 && only.copies === 1;
  const rest = joins
    ? { parameter: only.parameter, children: only.children, tail: `.${only.label}` }
    : { parameter, children: folded, tail: "" };
  return { key: label, signature, elements, ...rest };
}

/**
 * Draws `[name, parameter]` pairs. Of several folded blocks only the first is open, and a closed module's rows are
 * made when it opens. `choose` is told a parameter, with the `names` of all that its row stands for.
 */
export function moduleTree(parameters, choose) {
  let rows = 0;

  function leaf({ label, parameter, copies }, names) {
    const chosen = { ...parameter, names };
    const onclick = (event) => choose(chosen, event.currentTarget);
    const name = el("span", {}, code(label), copies > 1 && badge(`× ${copies}`));
    const node = el(
      "button",
      { type: "button", onclick },
      name,
      el("span", { class: "muted" }, shape(parameter.shape)),
      code(spelled(parameter.layout)),
    );
    return Object.assign(node, { parameter: chosen });
  }

  function branch(module, paths, open) {
    const summary = el("summary", {}, code(module.label), module.copies > 1 && badge(`× ${module.copies}`));
    summary.append(el("span", { class: "muted" }, count(module.elements * module.copies)));
    const node = el("details", { open: open && "" }, summary);
    const inside = () =>
      node.children.length === 1 &&
      node.append(
        el(
          "div",
          {},
          level(
            module,
            paths.map((path) => `${path}.`),
          ),
        ),
      );
    if (open) inside();
    node.addEventListener("toggle", inside);
    return node;
  }

  function level({ children }, prefixes) {
    const blocks = children.filter((child) => /^\d+$/.test(child.key) && child.children.length);
    const commonest = blocks.toSorted((a, b) => b.copies - a.copies)[0];
    rows += children.length;
    const opens = (child) => rows < MOST_OPEN_ROWS && (child === commonest || !blocks.includes(child));
    const paths = ({ keys, tail }) => prefixes.flatMap((prefix) => keys.map((key) => prefix + key + tail));
    return children.map((child) => [
      child.parameter && leaf(child, paths(child)),
      child.children.length > 0 && branch(child, paths(child), opens(child)),
    ]);
  }

  return level(fold(grow(parameters)), [""]);
}
