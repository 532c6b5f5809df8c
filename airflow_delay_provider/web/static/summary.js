// The counts, which are also the status filter, the throttles and the chart.

import { zone } from "./airflow.js";
import { byId, el, number, plural, show } from "./dom.js";
import { countdown, format, inWords, range } from "./time.js";
import { change, FILTERS, orderFor, view } from "./view.js";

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
  show(byId("counts"), [{ ...counts, at: null }, view.status], () => STATUSES.map(card));
}

export const showQueue = (throttle) => change({ throttle, status: "throttled", order_by: "scheduled_at" });

export function showThrottles({ throttles }) {
  const queue = ({ name, limit, per_seconds, queued, next_turn_at }, index) =>
    el(
      "button",
      { id: `throttle-${index}`, title: "List this queue", onclick: () => showQueue(name) },
      el("strong", {}, name),
      `: ${number(queued)} queued `,
      el("span", { class: "muted" }, `· ${number(limit)} per ${inWords(per_seconds, "seconds")}`, next_turn_at && [" · next turn ", countdown(next_turn_at)]),
    );
  show(byId("throttles"), throttles, () => throttles.length > 0 && [el("h2", {}, "Throttles"), throttles.map(queue)]);
}

function bar({ waiting, due_from, due_before }, index, tallest) {
  const bucket = { fires_from: due_from, fires_before: due_before };
  const title = `${plural(waiting, "delay")} due ${range(bucket)}`;
  // The list gets the bucket's own instants, because a local time can be two of them.
  const onclick = () =>
    change({ ...FILTERS["Due from"], ...FILTERS["Due until"], bar: bucket, status: "waiting", order_by: "scheduled_at" });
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
