import { button, el, fill, focusOn } from "./dom.js";

/**
 * A column is `{ name, cell(row), kind, key(row) }`. Its kind is a class of tables.css, and with a `key` it
 * sorts. `order` is `{ column, sign }`; a caller that redraws the table passes the same object again.
 * On a phone each row becomes a card, unless the table is `narrow` enough to stay one.
 */
export function table(columns, rows, { chosen = () => false, order = {}, narrow = false } = {}) {
  const body = el("tbody");
  const heads = columns.map((column, n) =>
    el(
      "th",
      { scope: "col", class: column.kind },
      column.key ? button(column.name, () => sortBy(n), "quiet") : column.name,
    ),
  );
  const drawn = rows.map((row) => {
    const cells = columns.map(({ name, kind, cell }) =>
      el("td", { class: kind, "data-label": name }, cell(row)),
    );
    return { row, node: el("tr", { class: chosen(row) && "chosen" }, cells) };
  });

  function sortBy(column) {
    Object.assign(order, { column, sign: order.column === column ? -order.sign : 1 });
    draw();
  }

  function draw() {
    const key = columns[order.column]?.key;
    const sorted = key ? drawn.toSorted((a, b) => compare(key(a.row), key(b.row), order.sign)) : drawn;
    const direction = order.sign > 0 ? "ascending" : "descending";
    heads.forEach((head, n) => (head.ariaSort = n === order.column ? direction : null));
    fill(
      body,
      sorted.map(({ node }) => node),
    );
  }

  draw();
  return el(
    "div",
    { class: ["table", narrow ? "kept" : "cards"] },
    el("table", {}, el("thead", {}, el("tr", {}, heads)), body),
  );
}

/** For a table that has just grown: reading goes on at its first new row. */
export const focusRow = (place, n) => focusOn(place.querySelectorAll("tbody tr")[n]);

/** Rows with no value come last either way. */
function compare(a, b, sign) {
  const missing = [a, b].map((value) => value === undefined || value === null);
  if (missing[0] || missing[1]) return missing[0] - missing[1];
  return sign * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
}
