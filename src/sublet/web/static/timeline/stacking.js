// Where in a host's row each span lies, as shares of its height. What is left blank is free.

const EPSILON = 1e-3;
const PADDING_MOST = 0.3;

/**
 * Give each item its `bands`, a list of [top, bottom]. It has several if no one gap is high enough.
 * Items thinner than `legible` are padded, as long as the row has that to spare.
 */
export function stack(items, legible) {
  items.sort((one, other) => one.start - other.start || other.share - one.share);
  let height = sweep(items, legible);
  if (height > 1 + EPSILON && legible) height = sweep(items, 0);
  if (height <= 1) return;
  for (const item of items) item.bands = item.bands.map((band) => band.map((edge) => edge / height));
}

function sweep(items, legible) {
  let present = [];
  let height = 0;
  for (const item of items) {
    present = present.filter((other) => other.end > item.start);
    const padded = present.reduce((sum, other) => sum + other.padding, 0);
    item.padding = Math.max(Math.min(legible - item.share, PADDING_MOST - padded), 0);
    item.bands = take(gapsBetween(present), Math.max(item.share + item.padding, 2 * EPSILON));
    height = Math.max(height, item.bands.at(-1)[1]);
    present.push(item);
  }
  return height;
}

function gapsBetween(items) {
  const gaps = [];
  let edge = 0;
  for (const [top, bottom] of items.flatMap((item) => item.bands).sort((one, other) => one[0] - other[0])) {
    if (top - edge > EPSILON) gaps.push([edge, top]);
    edge = bottom;
  }
  return [...gaps, [edge, Infinity]];
}

function take(gaps, share) {
  const whole = gaps.find(([top, bottom]) => Math.min(bottom, 1) - top >= share - EPSILON);
  if (whole) return [[whole[0], whole[0] + share]];
  const bands = [];
  for (const [top, bottom] of gaps) {
    if (share <= EPSILON) break;
    bands.push([top, Math.min(bottom, top + share)]);
    share -= bottom - top;
  }
  return bands;
}
