// Sizes and times are rounded as the command line rounds them.

const digits = (x) => (Math.abs(x) >= 100 ? x.toFixed(0) : String(Number(x.toPrecision(3))));

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"].map((name, n) => [name, 1024 ** n]);
const TIME_UNITS = ["s", "ms", "µs", "ns"].map((name, n) => [name, 1000 ** -n]);

/** The name and size of the unit in which a value reads best. */
export const byteUnit = (n) =>
  BYTE_UNITS.find(([, size]) => Math.abs(n) / size < 1023.5) ?? BYTE_UNITS.at(-1);
export const timeUnit = (s) =>
  TIME_UNITS.find(([, size]) => !s || Math.abs(s) >= 0.9995 * size) ?? TIME_UNITS.at(-1);

const inUnit = (value, [name, size]) => `${digits(value / size)}\u00a0${name}`;
export const bytes = (n) => inUnit(n, byteUnit(n));
/** For a field: the server reads it back as the same number. */
export function exactBytes(n) {
  const rounded = (size) => Number((n / size).toFixed(2));
  const [name, size] = BYTE_UNITS.findLast(([, size]) => n >= size && Math.abs(rounded(size) * size - n) < 1);
  return `${rounded(size)}${name}`;
}
export const seconds = (s) => inUnit(s, timeUnit(s));
/** A cluster's file may spell it already. */
export const bandwidth = (n) => (typeof n === "number" ? `${Number((n / 1e9).toPrecision(3))} GB/s` : n);
export const whole = (n) => Math.round(n).toLocaleString("en-US");
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const shape = (sizes) => sizes.join(" × ") || "scalar";
/** A scalar's layout has no entries, so it is shown as `R`. */
export const spelled = (layout) => layout.replace(/^(?=\+|$)/, "R");
export const plural = (n, one, many = `${one}s`) => `${whole(n)} ${n === 1 ? one : many}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const spaced = (name) => name.replaceAll("_", " ");
export const collective = (kind) => kind.replaceAll("_", "-");
export const axes = (numbers) => `${numbers.length > 1 ? "axes" : "axis"} ${numbers.join(", ")}`;
export const sum = (numbers) => numbers.reduce((total, n) => total + n, 0);

export const count = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 })
  .format;

export function change(from, to) {
  if (Math.abs(to - from) <= 0.0005 * from) return "same";
  if (!from) return "new";
  return to > 10 * from
    ? `× ${whole(to / from)}`
    : `${to > from ? "+" : "−"}${percent(Math.abs(to / from - 1))}`;
}

/** `0–3, 8`, or the start of a longer list. */
export function numbering(labels) {
  const runs = [];
  for (const n of labels.map(Number)) {
    if (runs.at(-1)?.[1] === n - 1) runs.at(-1)[1] = n;
    else runs.push([n, n]);
  }
  const texts = runs.map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return (texts.length > 4 ? [...texts.slice(0, 3), "…", texts.at(-1)] : texts).join(", ");
}

export function recipe(degrees) {
  const usual = { zero: 3, sp: 0 };
  const unusual = Object.entries(degrees).filter(([key, value]) => value !== (usual[key] ?? 1));
  return unusual.map((pair) => pair.join("=")).join(",") || "replicate=1";
}

export const moment = (since1970) =>
  new Date(1000 * since1970).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** The options by which a request narrows the search, in words. */
const FIXED_WORDS = {
  recipe: (degrees) =>
    `recipe ${Object.entries(degrees)
      .map((pair) => pair.join("="))
      .join(",")}`,
  mesh: (sizes) => `mesh ${sizes.join("x")}`,
  stages: (count) => plural(count, "stage"),
  interleave: (count) => `interleave ${count}`,
  schedule: (name) => `schedule ${name}`,
  offload: (what) => `offload ${what}`,
  pins: (pins) => plural(Object.keys(pins).length, "pin"),
  micro_batch: (size) => `micro-batch ${size}`,
  recompute: (which) => `recompute ${which}`,
  launcher: (name) => `launcher ${name}`,
};

/** Like `mesh 2x4 and 3 pins`. Empty if `options` has none of them. */
export const fixedWords = (options) =>
  new Intl.ListFormat("en-GB").format(
    Object.keys(FIXED_WORDS)
      .filter((name) => options[name] && options[name] !== "auto")
      .map((name) => FIXED_WORDS[name](options[name])),
  );
