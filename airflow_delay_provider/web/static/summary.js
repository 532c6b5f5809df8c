// The counts, which are also the status filter, the throttles and the chart.

import { zone } from "./airflow.js";
import { get } from "./api.js";
import { byId, el, number, plural, show } from "./dom.js";
import { countdown, format, range } from "./time.js";
import { change, FILTERS, orderFor, view, where } from "./view.js";

const STATUSES = ["waiting", "overdue", "held", "throttled", "stalled", "executed", "cancelled", "error", "all"];
const CLOCK = { hour: "2-digit", minute: "2-digit" };
// How many buckets lie between two labels, and how a label is written.
const AXES = {
  hour: [5, CLOCK],
  day: [3, CLOCK],
  week: [4, { weekday: "short", ...CLOCK }],
  month: [5, { day: "numeric", month: "short" }],
};

export const countOf = (counts, status) =>
  counts[status] ?? counts.waiting + counts.executed + counts.cancelled + counts.error;

export function showCounts(counts) {
  const card = (status) =>
    el(
      "button",
      {
        id: `status-${status}`,
        class: status,
        "aria-pressed": String(view.status === status),
        onclick: () => change({ status, order_by: orderFor(status) }),
      },
      el("span", {}, status),
      el("strong", {}, counts ? number(countOf(counts, status)) : "–"),
    );
  show(byId("counts"), [counts, view.status], () => STATUSES.map(card));
}

export const showQueue = (throttle) => change({ throttle, status: "throttled", order_by: "scheduled_at" });

function queue({ name, rate, queued, matching, empty_at }, index) {
  return el(
    "button",
    { id: `throttle-${index}`, title: "List this queue", onclick: () => showQueue(name) },
    el("strong", {}, name),
    `: ${number(queued)} queued${matching < queued ? `, ${number(matching)} matching` : ""} `,
    el("span", { class: "muted" }, `· ${rate}`, empty_at && [" · empty ", countdown(empty_at)]),
  );
}

export function showThrottles({ throttles }) {
  show(byId("throttles"), throttles, () => throttles.length > 0 && [el("h2", {}, "Throttles"), throttles.map(queue)]);
}

async function listBar(bucket, size) {
  // The list gets the bucket's own instants, because a local time can be two of them.
  const chosen = { ...FILTERS["Due from"], ...FILTERS["Due until"], bar: bucket };
  // A bar also counts the delays that have fired and whose work waits, and those are not among the waiting ones.
  const counts = await get("counts", where({ ...view, ...chosen })).catch(() => null);
  change({ ...chosen, status: counts?.waiting < size ? "all" : "waiting", order_by: "scheduled_at" });
}

function bar({ waiting, due_from, due_before }, index, tallest) {
  const bucket = { fires_from: due_from, fires_before: due_before };
  const title = `${plural(waiting, "delay")} due ${range(bucket)}`;
  const onclick = () => listBar(bucket, waiting);
  const figure = el("span", {}, waiting.toLocaleString("en-US", { notation: "compact" }));
  const node = el("button", { id: `bar-${index}`, title, "aria-label": title, onclick }, figure);
  node.style.height = `${(100 * waiting) / tallest}%`;
  return node;
}

export function showChart({ buckets }) {
  const numbers = buckets.map((bucket) => bucket.waiting);
  const total = numbers.reduce((sum, each) => sum + each);
  const [tallest, [every, parts]] = [Math.max(...numbers), AXES[view.span]];
  byId("chart-total").textContent = total ? plural(total, "delay") : "Nothing in this span";
  // The first bucket begins now, which is no round time. A narrow screen leaves the minor labels out.
  const label = ({ due_from }, index) =>
    index % every === 1 && index < buckets.length - 2 &&
    el("small", { class: index % (2 * every) !== 1 && "minor" }, format(due_from, parts));
  show(byId("bars"), [buckets, zone()], () =>
    buckets.map((bucket, index) =>
      el(
        "div",
        { class: index === numbers.indexOf(tallest) ? "bucket tallest" : "bucket" },
        bucket.waiting > 0 && bar(bucket, index, tallest),
        label(bucket, index),
      ),
    ),
  );
}
