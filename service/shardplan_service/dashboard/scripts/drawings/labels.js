// Where a scatter's labels go, so that none can be taken for another point's.

const [LETTER, LINE, MARKER, CLEARANCE] = [8, 14, 12, 5];
const SIDES = {
  "top center": [0, -1],
  "middle right": [1, 0],
  "middle left": [-1, 0],
  "bottom center": [0, 1],
};

/** A box is its centre and its size. */
const overlap = (a, b) =>
  2 * Math.abs(a.x - b.x) < a.width + b.width && 2 * Math.abs(a.y - b.y) < a.height + b.height;

/** For each spot `{ x, y, label }`, the side on which its label is clear of all else, if there is one. */
export function placeLabels(spots, area, obstacles) {
  const taken = [...obstacles];
  const size = MARKER + 2 * CLEARANCE;
  return spots.map((spot) => {
    if (!spot.label) return undefined;
    const markers = spots
      .filter((other) => other !== spot)
      .map(({ x, y }) => ({ x, y, width: size, height: size }));
    if (markers.some(({ x, y }) => Math.hypot(x - spot.x, y - spot.y) < MARKER / 2)) return undefined;
    const width = LETTER * spot.label.length;
    for (const [side, [right, down]] of Object.entries(SIDES)) {
      const x = spot.x + (right * (MARKER + width)) / 2;
      const box = { x, y: spot.y + (down * (MARKER + LINE)) / 2, width, height: LINE };
      if (x < width / 2 || x > area.width - width / 2) continue;
      if ([...markers, ...taken].some((other) => overlap(box, other))) continue;
      taken.push(box);
      return side;
    }
    return undefined;
  });
}
