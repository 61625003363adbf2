// The options by which a request narrows the search, in words.
import { plural } from "../core/format.js";

const WORDS = {
  recipe: (degrees) =>
    `recipe ${Object.entries(degrees)
      .map((pair) => pair.join("="))
      .join(",")}`,
  mesh: (sizes) => `mesh ${sizes.join("x")}`,
  stages: (count) => plural(count, "stage"),
  interleave: (count) => `interleave ${count}`,
  pins: (pins) => plural(Object.keys(pins).length, "pin"),
  micro_batch: (size) => `micro-batch ${size}`,
  recompute: (which) => `recompute ${which}`,
  launcher: (name) => `launcher ${name}`,
};

/** Like `mesh 2x4 and 3 pins`. Empty if `options` has none of them. */
export const fixedWords = (options) =>
  new Intl.ListFormat("en-GB").format(
    Object.keys(WORDS)
      .filter((name) => options[name])
      .map((name) => WORDS[name](options[name])),
  );
