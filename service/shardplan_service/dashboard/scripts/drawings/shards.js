// A tensor drawn as its shards, each with the ranks that hold it, and the same in words.
import { code, el } from "../core/dom.js";
import { axes, capital, plural, whole } from "../core/format.js";
import { abridged, holders, parseLayout, pieceRange, piecesOf, product, shardRanges } from "./geometry.js";

const MOST_ROWS = 8;
const MOST_COLUMNS = 4;

/** A number field for the rank to follow. Its `set` is for a click on a picture. */
export function rankPicker(devices, onChange, first = 0) {
  const input = el("input", { type: "number", min: 0, max: devices - 1, value: first });
  const node = el("label", { class: "follow" }, "Rank", input);
  input.oninput = () => input.value && input.validity.valid && onChange(input.valueAsNumber);
  node.set = (rank) => onChange((input.value = rank));
  return node;
}

/** For a stage of a pipeline, `mesh` and `rank` are within it, and `base` is its first rank. */
export function shardPicture(shape, text, mesh, rank, onPick, base) {
  const layout = parseLayout(text);
  const followed = piecesOf(layout, mesh, rank);
  const parts = layout.dims.map((each) => each.map((axis) => mesh[axis]));
  const splitFirst = [...shape.keys()].sort((a, b) => (product(parts[b]) > 1) - (product(parts[a]) > 1));
  const [down, across] = splitFirst.slice(0, 2).sort((a, b) => a - b);
  const along = (dim, most) =>
    dim === undefined ? [0] : abridged(product(parts[dim]), most, [followed[dim]]);
  const [rows, columns] = [along(down, MOST_ROWS), along(across, MOST_COLUMNS)];
  const span = (dim, piece) =>
    dim === undefined || piece === null ? "" : pieceRange(shape[dim], parts[dim], piece).join(":");

  function cell(row, column) {
    if (row === null || column === null) return el("span", {}, row === null ? "⋮" : "…");
    const pieces = followed.map((piece, dim) => (dim === down ? row : dim === across ? column : piece));
    const held = holders(layout, mesh, pieces, columns.length > 2 ? 2 : 4);
    const isEmpty = shardRanges(shape, layout, mesh, held.first[0]).some(([start, stop]) => start === stop);
    const isFollowed = pieces.every((piece, dim) => piece === followed[dim]);
    const kinds = [
      "shard",
      layout.pending.length > 0 && "pending",
      isEmpty && "vacant",
      isFollowed && "followed",
    ];
    return el(
      "span",
      { class: kinds, onclick: () => onPick((base ?? 0) + held.first[0]) },
      rankList(held, mesh, base),
      isEmpty && " (empty)",
    );
  }

  const track = (piece, size) => (piece === null ? "1rem" : size);
  const style = {
    "grid-template-columns": `max-content ${columns.map((piece) => track(piece, "minmax(0, 1fr)")).join(" ")}`,
    "grid-template-rows": `auto ${rows.map((piece) => track(piece, "1fr")).join(" ")}`,
    "min-height": "9rem",
  };
  const grid = el(
    "div",
    { class: "shards", role: "img", "aria-label": layoutWords(text, mesh), style },
    el("span"),
    columns.map((column) => el("span", { class: "above" }, span(across, column).replace(":", ":\u200b"))),
    rows.map((row) => [
      el("span", { class: "side" }, span(down, row)),
      columns.map((column) => cell(row, column)),
    ]),
  );
  const hidden = splitFirst.slice(2).some((dim) => product(parts[dim]) > 1)
    ? `; the others as on rank ${(base ?? 0) + rank}`
    : "";
  const sides = shape.length > 2 ? ` Dimension ${down} runs down and ${across} across${hidden}.` : "";
  return el(
    "figure",
    { class: "stack tight" },
    grid,
    el("figcaption", { class: "muted small" }, `Each shard lists its ranks.${sides}`),
  );
}

function rankList({ count, first }, mesh, base) {
  if (count > 1 && count === product(mesh))
    return base === undefined ? `all ${whole(count)} ranks` : `${base}–${base + count - 1}`;
  return (
    first.map((rank) => (base ?? 0) + rank).join(", ") +
    (count > first.length ? ` +${whole(count - first.length)}` : "")
  );
}

export function layoutWords(text, mesh) {
  const { dims, pending } = parseLayout(text);
  const size = (numbers) => product(numbers.map((axis) => mesh[axis]));
  const used = [...dims.flat(), ...pending.flatMap((each) => each.axes)];
  const copying = [...mesh.keys()].filter((axis) => !used.includes(axis) && mesh[axis] > 1);
  if (!used.length) return "Every device holds all of it.";
  const phrases = [
    ...dims.map(
      (each, dim) => each.length && `dimension ${dim} is cut in ${whole(size(each))} over ${axes(each)}`,
    ),
    ...pending.map((each) => `a ${each.kind} is pending over ${axes(each.axes)}`),
    copying.length && `each shard has ${whole(size(copying))} copies, along ${axes(copying)}`,
  ];
  return `${capital(phrases.filter(Boolean).join("; "))}.`;
}

export function holding(shape, text, mesh, rank) {
  const layout = parseLayout(text);
  const ranges = shardRanges(shape, layout, mesh, rank);
  const elements = plural(product(ranges.map(([start, stop]) => stop - start)), "element");
  const what = code(`[${ranges.map((range) => range.join(":")).join(", ")}]`);
  return [`Rank ${rank} holds ${layout.pending.length ? "one term of " : ""}`, what, `, ${elements}.`];
}
