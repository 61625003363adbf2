// From a row of the module tree to lines in the field of pins.

const MOST_ROWS = 8;

const literal = (name) => name.replace(/[[*?]/g, "[$&]");

/** One glob if it matches these parameters and no other; else a pattern for each. */
export function globsFor(names, plan) {
  const split = names.map((name) => name.split("."));
  const parts = split[0].map((part, n) => (split.every((other) => other[n] === part) ? part : null));
  const pattern = new RegExp(
    `^${parts.map((part) => part?.replace(/\W/g, "\\$&") ?? ".*").join("\\.")}$`,
    "s",
  );
  const wanted = new Set(names);
  const aliases = [
    ...Object.keys(plan.parameters).map((name) => [name, name]),
    ...Object.entries(plan.graph.origin?.tied ?? {}),
  ];
  return aliases.some(([alias, name]) => !wanted.has(name) && pattern.test(alias))
    ? names.map(literal)
    : [parts.map((part) => (part === null ? "*" : literal(part))).join(".")];
}

/** Adds a line for each glob, and selects the last one's layout. What is typed there goes into them all. */
export function offerPins(field, globs, layout) {
  const replaced = new Set(globs);
  const others = field.value
    .split("\n")
    .filter((line) => line.trim() && !replaced.has(line.slice(0, line.lastIndexOf("="))));
  let head = "";

  function write(text, from, to) {
    field.value = [...others, ...globs.map((glob) => `${glob}=${text}`)].join("\n");
    head = field.value.slice(0, field.value.length - text.length);
    field.setSelectionRange(head.length + from, head.length + to);
    field.scrollTop = field.scrollHeight;
  }

  function mirror() {
    const typed = field.value.slice(head.length);
    const caret = field.selectionStart - head.length;
    if (field.value.startsWith(head) && !typed.includes("\n")) write(typed, caret, caret);
    else field.oninput = null;
  }

  field.rows = Math.max(field.rows, Math.min(2 * (others.length + globs.length), MOST_ROWS)); // lines may wrap
  field.focus({ preventScroll: true });
  write(layout, 0, layout.length);
  field.oninput = globs.length > 1 ? mirror : null;
}
