// Times in Airflow's chosen zone, and countdowns by the server's clock.

import { zone } from "./airflow.js";
import { el } from "./dom.js";

const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
let skew = 0;

export function setClock(serverNow) {
  skew = Date.parse(serverNow) - Date.now();
}

// Swedish writes 2031-03-04 09:00:00, as Airflow does.
export const stamp = (moment) => new Date(moment).toLocaleString("sv-SE", { timeZone: zone() });
export const forInput = (moment) => stamp(moment).slice(0, 16).replace(" ", "T");
export const format = (moment, parts) => new Date(moment).toLocaleString("en-GB", { timeZone: zone(), ...parts });

/** The two largest units: "2d 5h", "4m 10s". */
export function length(seconds) {
  const whole = Math.round(seconds);
  const counts = UNITS.map(([, size], index) => Math.floor((index ? whole % UNITS[index - 1][1] : whole) / size));
  const first = counts.findIndex(Boolean);
  return first < 0 ? "0s" : UNITS.map(([unit], index) => counts[index] + unit).slice(first, first + 2).join(" ");
}

export const lateness = (seconds) => (seconds < 10 ? `${seconds.toFixed(2)}s` : length(seconds));

function remaining(moment) {
  const seconds = (Date.parse(moment) - Date.now() - skew) / 1000;
  if (Math.abs(seconds) < 1) return "now";
  return seconds > 0 ? `in ${length(seconds)}` : `${length(-seconds)} ago`;
}

export const countdown = (moment) => el("time", { datetime: moment, class: "countdown" }, remaining(moment));

export function tick() {
  for (const node of document.querySelectorAll(".countdown")) {
    const text = remaining(node.dateTime);
    if (node.textContent !== text) node.textContent = text;
  }
}
