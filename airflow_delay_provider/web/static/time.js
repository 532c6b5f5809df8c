// Times in Airflow's chosen zone, and countdowns by the server's clock.

import { zone } from "./airflow.js";
import { el, plural } from "./dom.js";

const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };
let skew = 0;

export function setClock(serverNow) {
  skew = Date.parse(serverNow) - Date.now();
}

export const INSTANT = /\d{4}-\d\d-\d\dT[\d:.]+(?:Z|\+00:00)/g;

// Swedish writes 2031-03-04 09:00:00, as Airflow does.
const wall = (moment) => new Date(moment).toLocaleString("sv-SE", { timeZone: zone() });
export const forInput = (moment) => wall(moment).slice(0, 16).replace(" ", "T");

/** The instant of a time such as "2031-03-04 09:00" in the reader's zone, or nothing if it is no time. */
export function instantOf(text = "") {
  const asIfUtc = (time) => Date.parse(`${time.replace(" ", "T")}Z`);
  const wanted = asIfUtc(text);
  // The second step corrects a first guess that lay on the other side of a change of the clocks.
  const closer = (guess) => guess + wanted - asIfUtc(wall(guess));
  return new Date(closer(closer(wanted))).toJSON()?.replace(".000", "");
}

export const format = (moment, parts) => new Date(moment).toLocaleString("en-GB", { timeZone: zone(), ...parts });

/** Within an hour of a change of the clocks, a time names its offset, since it may come twice. */
function offsetIfNeeded(moment) {
  const offset = (hours) => format(Date.parse(moment) + hours * 3600_000, { timeZoneName: "shortOffset" }).split(" ").pop();
  return offset(-1) === offset(1) ? "" : ` ${offset(0)}`;
}

export const stamp = (moment) => wall(moment) + offsetIfNeeded(moment);

/** A bucket of the chart. */
export function range({ fires_from, fires_before }) {
  const [from, to] = [fires_from, fires_before].map((moment) => wall(moment).slice(0, 16) + offsetIfNeeded(moment));
  return `from ${from} to ${to}`;
}

function twoLargest(seconds) {
  let rest = Math.round(seconds);
  const parts = Object.entries(UNITS).map(([unit, size]) => {
    const count = Math.floor(rest / size);
    rest -= count * size;
    return [count, unit];
  });
  return parts.slice(parts.findIndex(([count]) => count)).slice(0, 2);
}

/** "2d 5h", "4m 10s". */
const length = (seconds) => twoLargest(seconds).map(([count, unit]) => count + unit[0]).join(" ");

/** "1 day 16 hours", "0.5 seconds". */
export function inWords(amount, unit) {
  const seconds = amount * UNITS[unit.slice(0, -1)];
  if (seconds < 60) return plural(seconds, "second");
  return twoLargest(seconds).filter(([count]) => count).map((part) => plural(...part)).join(" ");
}

/** "40 hours 5 minutes". It names no days, because under business time these are open hours. */
export function inHours(seconds) {
  const minutes = Math.ceil(seconds / 60);
  const parts = [[Math.floor(minutes / 60), "hour"], [minutes % 60, "minute"]];
  return parts.filter(([count]) => count).map((part) => plural(...part)).join(" ");
}

export const lateness = (seconds) => (seconds < 10 ? `${seconds.toFixed(2)}s` : length(seconds));

function remaining(moment, isEstimate) {
  const seconds = (Date.parse(moment) - Date.now() - skew) / 1000;
  if (Math.abs(seconds) < 1) return "now";
  return seconds > 0 ? `in ${isEstimate ? "about " : ""}${length(seconds)}` : `${length(-seconds)} ago`;
}

export const countdown = (moment, isEstimate) =>
  el("time", { datetime: moment, class: isEstimate ? "countdown estimate" : "countdown" }, remaining(moment, isEstimate));

export function tick() {
  for (const node of document.querySelectorAll(".countdown")) {
    const text = remaining(node.dateTime, node.matches(".estimate"));
    if (node.textContent !== text) node.textContent = text;
  }
}
