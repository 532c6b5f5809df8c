// The counts, which are also the status filter, and the chart.

import { zone } from "./airflow.js";
import { byId, el, number, plural, show } from "./dom.js";
import { forInput, format, stamp } from "./time.js";
import { change, orderFor, view } from "./view.js";

const STATUSES = ["waiting", "overdue", "executed", "cancelled", "error", ""];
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
        id: `status-${status || "all"}`,
        class: status || "all",
        "aria-pressed": String(view.status === status),
        onclick: () => change({ status, order_by: orderFor(status) }),
      },
      el("span", {}, status || "all"),
      el("strong", {}, counts ? number(countOf(counts, status)) : "–"),
    );
  show(byId("counts"), [counts, view.status], () => STATUSES.map(card));
}

function bar({ due_from, due_before, waiting }, tallest) {
  const title = `${plural(waiting, "delay")} due from ${stamp(due_from)} to ${stamp(due_before)}`;
  const onclick = () =>
    change({ status: "waiting", order_by: "scheduled_at", due_from: forInput(due_from), due_before: forInput(due_before) });
  const figure = el("span", {}, waiting.toLocaleString("en-US", { notation: "compact" }));
  const node = el("button", { id: `bar-${due_from}`, title, "aria-label": title, onclick }, figure);
  node.style.height = `${(100 * waiting) / tallest}%`;
  return node;
}

export function showChart({ buckets }) {
  const numbers = buckets.map((bucket) => bucket.waiting);
  const total = numbers.reduce((sum, each) => sum + each);
  const [every, parts] = AXES[view.span];
  byId("chart-total").textContent = total ? plural(total, "delay") : "Nothing in this span";
  show(byId("bars"), [buckets, zone()], () =>
    buckets.map((bucket, index) =>
      el(
        "div",
        { class: "bucket" },
        bucket.waiting > 0 && bar(bucket, Math.max(...numbers)),
        index % every === 0 && index < buckets.length - 1 && el("small", {}, format(bucket.due_from, parts)),
      ),
    ),
  );
}
