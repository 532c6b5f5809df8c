// What the reader has chosen to look at. It outlasts a visit to another page.

import { zone } from "./airflow.js";

const given = new URLSearchParams(location.search);
// Airflow leaves a placeholder, or "undefined", in the address for what a page does not have.
const isReal = (value) => !/^(\{[A-Z_]+\}|undefined|)$/.test(value);
const pick = (...names) => Object.fromEntries([...given].filter(([name, value]) => names.includes(name) && isReal(value)));

/** The DAG, run or task instance whose tab this is. */
export const scope = pick("dag_id", "run_id", "task_id", "map_index");
export const PAGE_SIZE = 50;

/** Each filter as the page names it, with the values that turn it off. `bar` is a bucket of the chart. */
export const FILTERS = {
  Key: { key: "" },
  "Key prefix": { key_prefix: "" },
  DAG: { dag_id: "" },
  "Starts DAG": { target_dag_id: "" },
  Client: { client_id: "" },
  "Due from": { from_date: "", from_time: "" },
  "Due until": { until_date: "", until_time: "" },
  "Chart bar": { bar: null },
};
export const NO_FILTERS = Object.assign({}, ...Object.values(FILTERS));

/** What waits is best seen soonest first, and what has ended latest first. */
export const orderFor = (status) => (["waiting", "overdue", "held"].includes(status) ? "scheduled_at" : "-scheduled_at");

const place = `delays${location.search}`;
const linked = pick("status", "key", "key_prefix", "target_dag_id", "client_id");
const status = linked.status?.trim().toLowerCase().replace("canceled", "cancelled") ?? (scope.run_id ? "all" : "waiting");
// A link that names what to show wins over what was looked at last.
const remembered = Object.keys(linked).length ? null : JSON.parse(sessionStorage.getItem(place));

export const view = { ...NO_FILTERS, ...linked, status, order_by: orderFor(status), offset: 0, span: "day", ...remembered };
view.status ||= "all";

export function change(changes) {
  Object.assign(view, { offset: 0 }, changes);
  sessionStorage.setItem(place, JSON.stringify(view));
  dispatchEvent(new Event("viewchange"));
}

export const filtersInUse = () =>
  Object.keys(FILTERS).filter((label) => Object.keys(FILTERS[label]).some((name) => `${view[name] ?? ""}`.trim()));

/** The API's filter for a view, without its status. A date with no time is that whole day. */
export function where(chosen = view) {
  const { key, key_prefix, dag_id, target_dag_id, client_id } = chosen;
  const due_from = chosen.from_date && `${chosen.from_date} ${chosen.from_time || "00:00"}`;
  const due_before = chosen.until_date && `${chosen.until_date} ${chosen.until_time || "24:00"}`;
  const all = { key, key_prefix, dag_id, target_dag_id, client_id, due_from, due_before, ...chosen.bar, ...scope };
  return { ...Object.fromEntries(Object.entries(all).filter(([, value]) => value.trim())), timezone: zone() };
}
