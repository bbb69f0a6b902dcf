// Where a place in a log lies on the picture's axis, from 0 at the fence to 1 at the end.

import { size } from "./format.js";

/** @typedef {[place: number, time: number]} Knot */

const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
const TIME_STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((count) => count * unit)),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 4, 7, 14, 30, 60, 120, 365, 3650].map((count) => count * DAY),
];
const TICKS_MAX = 7;

/**
 * Between two samples that are not neighbours, the pace is taken to be even.
 * @param {Layout} layout
 */
function knotsOf({ samples, fence }) {
  /** @type {Knot[]} */
  const knots = [];
  for (const [index, [sequence, time, place]] of samples.entries()) {
    const previous = samples[index - 1];
    if (!previous || previous[0] + 1 === sequence) knots.push([previous?.[2] ?? fence, time]);
    knots.push([place, time]);
  }
  return knots;
}

/**
 * Follows the line between two knots from one coordinate to the other.
 * @param {Knot | undefined} low
 * @param {Knot | undefined} high
 * @param {0 | 1} given
 * @param {number} value
 */
function between(low, high, given, value) {
  const sought = given ? 0 : 1;
  if (!low || !high) return (low ?? high)?.[sought] ?? 0;
  return low[sought] + ((high[sought] - low[sought]) * (value - low[given])) / (high[given] - low[given]);
}

/**
 * @param {number} time
 * @param {number} step
 * @param {number} length Of the whole axis.
 */
function tickLabel(time, step, length) {
  const date = new Date(time);
  const clock = date.toLocaleTimeString("en-GB");
  if (step < SECOND) return `${clock.slice(3)}.${String(time % SECOND).padStart(3, "0")}`;
  if (step < MINUTE) return clock;
  if (step < DAY && !clock.startsWith("00:00")) return clock.slice(0, 5);
  return date.toLocaleDateString("en-GB", { month: "short", [length > 300 * DAY ? "year" : "day"]: "numeric" });
}

/**
 * `undefined` if all readable entries have the same time.
 * @param {Layout} layout
 */
export function timeScale(layout) {
  const knots = knotsOf(layout);
  const [start, stop] = [knots[0]?.[1] ?? 0, knots.at(-1)?.[1] ?? 0];
  const length = stop - start;
  if (length <= 0) return undefined;
  const step = TIME_STEPS.find((step) => length / step <= TICKS_MAX) ?? length;
  const zone = new Date(start).getTimezoneOffset() * MINUTE;
  const first = Math.ceil((start - zone) / step) * step + zone;
  const times = Array.from({ length: Math.floor((stop - first) / step) + 1 }, (_, index) => first + index * step);
  return {
    start,
    length,
    ticks: times.map((time) => ({ at: (time - start) / length, label: tickLabel(time, step, length) })),
    /**
     * The time of the entry that begins at `place`.
     * @param {number} place
     */
    at(place) {
      const index = knots.findLastIndex((knot) => knot[0] <= place);
      return (between(knots[index], knots[index + 1], 0, place) - start) / length;
    },
    /**
     * The end of what was published before `fraction`.
     * @param {number} fraction
     */
    placeAt(fraction) {
      const time = start + fraction * length;
      const index = knots.findLastIndex((knot) => knot[1] < time);
      return fraction >= 1 ? layout.end : between(knots[index], knots[index + 1], 1, time);
    },
  };
}

/**
 * It counts back from the end, as a size limit does.
 * @param {Layout} layout
 */
export function sizeScale({ fence, end }) {
  const length = Math.max(end - fence, 1);
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(length / TICKS_MAX)));
  const sizes = Array.from({ length: Math.floor((end - fence) / step) }, (_, index) => (index + 1) * step);
  return {
    ticks: sizes.map((bytes) => ({ at: 1 - bytes / length, label: size(bytes) })),
    at: (/** @type {number} */ place) => (place - fence) / length,
  };
}
