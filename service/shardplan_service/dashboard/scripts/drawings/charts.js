// Plotly, loaded after the page's first paint, and drawn again when the theme or the width changes.
import { el, fill, note } from "../core/dom.js";
import { given } from "../core/given.js";

let loading = null;

function plotly() {
  loading ??= new Promise((resolve, reject) => {
    if (window.Plotly) return resolve(window.Plotly);
    const script = el("script", { src: given.plotly, onload: () => resolve(window.Plotly), onerror: reject });
    requestAnimationFrame(() => document.head.append(script));
  });
  return loading;
}

/** Plotly reads a few HTML tags in its texts, so names go through this. */
export const plain = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** A colour of theme.css, as it is just now. */
export function colour(name) {
  const probe = document.body.appendChild(el("span", { style: { color: `var(--${name})` } }));
  const found = getComputedStyle(probe).color;
  probe.remove();
  return found;
}

export function axis(title, more = {}) {
  const line = colour("line");
  const titled = title ? { title: { text: title, standoff: 8, font: { size: 12 } } } : {};
  return {
    gridcolor: line,
    linecolor: line,
    zeroline: false,
    automargin: true,
    fixedrange: true,
    ...titled,
    ...more,
  };
}

/** A dashed line across a chart at `{ x }` or `{ y }`, such as the memory limit: its shape and its label. */
export function rule({ x, y }, text) {
  const level = x === undefined;
  const ends = level
    ? { xref: "paper", x0: 0, x1: 1, y0: y, y1: y }
    : { yref: "paper", y0: 0, y1: 1, x0: x, x1: x };
  const place = level
    ? { xref: "paper", x: 0, y, xanchor: "left", yanchor: "bottom", xshift: 3, yshift: 2 }
    : { yref: "paper", y: 1, x, xanchor: "right", yanchor: "top", xshift: -3 };
  return {
    shape: { type: "line", ...ends, line: { color: colour("ink"), width: 1.5, dash: "dash" } },
    label: { text, ...place, showarrow: false, font: { color: colour("ink") }, bgcolor: colour("card") },
  };
}

/**
 * `describe(width)` gives `{ data, layout }`, and is called for each drawing. Nothing is drawn until the chart nears
 * the screen. `node.redraw()` draws it again, and `ready` is called once, after the first drawing.
 */
export function chart(label, height, describe, ready = () => {}) {
  const node = el("div", {
    class: "chart",
    role: "img",
    "aria-label": label,
    style: { height: `${height}px` },
  });
  let [isWanted, width] = [false, 0];
  node.redraw = async () => {
    const library = await plotly().catch(() =>
      fill(node, note("bad", null, "The charts could not be loaded. Reload the page.")),
    );
    if (!library || !node.clientWidth) return;
    const isFirst = !width;
    width = node.clientWidth;
    const { data, layout } = describe(width);
    await library.react(
      node,
      data,
      { ...usualLayout(), width, height, ...layout },
      { displayModeBar: false, showTips: false },
    );
    if (isFirst) ready(node);
  };
  const nearing = new IntersectionObserver(
    (entries) => {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      nearing.disconnect();
      isWanted = true;
      node.redraw();
    },
    { rootMargin: "600px" },
  );
  nearing.observe(node);
  new ResizeObserver(() => isWanted && node.clientWidth !== width && node.redraw()).observe(node);
  addEventListener("themechange", () => width && node.redraw());
  return node;
}

function usualLayout() {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12 };
  return {
    font: { ...font, color: colour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 10, r: 10, t: 10, b: 10 },
    showlegend: false,
    dragmode: false,
    hoverlabel: {
      align: "left",
      bgcolor: colour("card"),
      bordercolor: colour("edge"),
      font: { ...font, color: colour("ink") },
    },
  };
}
