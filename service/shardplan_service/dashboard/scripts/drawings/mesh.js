// The mesh drawn over the cluster's nodes: one device, and its group on each axis.
import { el, fill, view } from "../core/dom.js";
import { plural, whole } from "../core/format.js";
import { swatch } from "./bars.js";
import { abridged, coordinates, indexOf, product } from "./geometry.js";
import { rankPicker } from "./shards.js";

const AXIS_COLOURS = ["orange", "sky", "green", "pink"];
const MOST_NODES = 10;
const MOST_IN_A_NODE = 16;

export function meshPicture({ mesh, cluster }) {
  const ui = view("mesh");
  const sizes = cluster.levels.map((level) => level.size);
  const [devices, inNode] = [product(sizes), sizes.at(-1)];
  const picker = rankPicker(devices, draw);

  function draw(rank) {
    const own = coordinates(mesh.shape, rank);
    const groups = mesh.shape.map((size, axis) =>
      Array.from({ length: size }, (_, n) => indexOf(mesh.shape, own.with(axis, n))),
    );
    const telling = [rank, ...groups.flatMap((group) => group.slice(0, 2))];
    const nodes = abridged(
      devices / inNode,
      MOST_NODES,
      telling.map((each) => Math.floor(each / inNode)),
    );
    const places = abridged(
      inNode,
      MOST_IN_A_NODE,
      telling.map((each) => each % inNode),
    );

    function device(other) {
      const apart = coordinates(mesh.shape, other).flatMap((index, axis) =>
        index === own[axis] ? [] : [axis],
      );
      const style = apart.length === 1 && { "--colour": `var(--${AXIS_COLOURS[apart[0]]})` };
      const kinds = ["device", other === rank && "followed", style && "peer"];
      return el("span", { class: kinds, style, onclick: () => picker.set(other) }, other);
    }

    const row = (node) => [
      el("span", {}, `node ${node}`),
      el(
        "div",
        { class: "node" },
        places.map((place) => (place === null ? "…" : device(node * inNode + place))),
      ),
    ];
    fill(
      ui.nodes,
      nodes.map((node) => (node === null ? [el("span", {}, "⋮"), el("span")] : row(node))),
    );
    fill(ui.axes, groups.map(axisWords));
  }

  function axisWords(group, axis) {
    const places = group.map((rank) => coordinates(sizes, rank));
    const crossed = cluster.levels.filter((_, n) => places.some((place) => place[n] !== places[0][n]));
    const links = crossed.map(
      ({ name, bandwidth }) =>
        `${name} (${typeof bandwidth === "number" ? `${Number((bandwidth / 1e9).toPrecision(3))} GB/s` : bandwidth})`,
    );
    const ranks = group.length > 4 ? [...group.slice(0, 3), "…", group.at(-1)] : group;
    return el(
      "li",
      {},
      swatch({ colour: AXIS_COLOURS[axis] }),
      el("strong", {}, `Axis ${axis}, ${mesh.names[axis]}`),
      `: ${plural(group.length, "device")}${mesh.data_axes.includes(axis) ? " that split the batch" : ""}`,
      el(
        "small",
        {},
        `Ranks ${ranks.join(", ")}`,
        links.length > 0 && `, over the links between ${links.join(" and ")}`,
      ),
    );
  }

  ui.nodes.ariaLabel = `${whole(devices)} devices in ${plural(devices / inNode, "node")}`;
  fill(ui.follow, picker);
  draw(0);
  return ui.root;
}
