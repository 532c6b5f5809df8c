// What the reader has chosen to look at. It lives in the browser's history entry, so Back and a reload bring it back.

import { isFramed, zone } from "./airflow.js";
import { forInput, instantOf } from "./time.js";

const given = new URLSearchParams(location.search);
// Airflow leaves a placeholder, or "undefined", in the address for what a page does not have.
const isReal = (value) => !/^(\{[A-Z_]+\}|undefined|)$/.test(value);
const pick = (...names) => Object.fromEntries([...given].filter(([name, value]) => names.includes(name) && isReal(value)));

/** The DAG, run or task instance whose tab this is. */
export const scope = pick("dag_id", "run_id", "task_id", "map_index");
export const PAGE_SIZE = 50;
/** The logged-in user, as the server names them. */
export const reader = { name: undefined };

/** Each filter as the page names it, with the values that turn it off. `bar` is a bucket of the chart. */
export const FILTERS = {
  Key: { key: "" },
  "Key prefix": { key_prefix: "" },
  DAG: { dag_id: "" },
  "Starts DAG": { target_dag_id: "" },
  Throttle: { throttle: "" },
  Client: { client_id: "" },
  "Due from": { from_date: "", from_time: "" },
  "Due until": { until_date: "", until_time: "" },
  "Chart bar": { bar: null },
};
export const NO_FILTERS = Object.assign({}, ...Object.values(FILTERS));

/** What waits is best seen soonest first, and what has ended latest first. */
export const orderFor = (status) => (["executed", "cancelled", "error", "all"].includes(status) ? "-scheduled_at" : "scheduled_at");

/** Fill the date and the time of one end of the filter, in the reader's zone, from an instant in the address. */
function linkedEnd(end, instant) {
  if (Number.isNaN(Date.parse(instant))) return {};
  const [date, time] = forInput(instant).split("T");
  return { [`${end}_date`]: date, [`${end}_time`]: time };
}

// Beside these, the address has `fires_from` and `fires_before`, and `dag` for the DAG filter, as `dag_id` is the scope.
const LINKED = ["status", "key", "key_prefix", "target_dag_id", "client_id", "throttle"];
const linked = {
  ...pick(...LINKED),
  dag_id: given.get("dag") ?? "",
  ...linkedEnd("from", given.get("fires_from")),
  ...linkedEnd("until", given.get("fires_before")),
};
// Whoever follows a link to one key wants to know what became of it, whatever its status is.
const usualStatus = scope.run_id || linked.key ? "all" : "waiting";
const status = linked.status?.trim().toLowerCase().replace("canceled", "cancelled") ?? usualStatus;
export const place = `delays ${JSON.stringify(scope)}`;
const first = { ...NO_FILTERS, ...linked, status, order_by: orderFor(status), offset: 0, span: "day", scroll: 0, open: null };

export const view = { ...first, ...parent.history.state?.[place] };
view.status ||= "all";

/** Note a change that needs no new rows. On a page of its own, the address follows, so that it can be passed on. */
export function keep(changes) {
  Object.assign(view, changes);
  const { fires_from, fires_before } = where();
  const filters = [
    ...LINKED.map((name) => [name, view[name]]),
    ["dag", view.dag_id],
    ["fires_from", view.bar?.fires_from ?? instantOf(fires_from)],
    ["fires_before", view.bar?.fires_before ?? instantOf(fires_before)],
  ];
  const query = new URLSearchParams([...Object.entries(scope), ...filters.filter(([, value]) => value)]);
  parent.history.replaceState({ ...parent.history.state, [place]: view }, "", isFramed ? undefined : `?${query}`);
}

export function change(changes) {
  keep({ offset: 0, ...changes });
  dispatchEvent(new Event("viewchange"));
}

/** What the reader has searched for, to fill a dialog with. */
export const namesInView = () => ({ key: view.key, client_id: view.client_id, dag_id: scope.dag_id ?? view.dag_id });

export const filtersInUse = () =>
  Object.keys(FILTERS).filter((label) => Object.keys(FILTERS[label]).some((name) => `${view[name] ?? ""}`.trim()));

/** The API's filter for a view, without its status. A date with no time is that whole day. */
export function where(chosen = view) {
  const { key, key_prefix, dag_id, target_dag_id, throttle, client_id } = chosen;
  const fires_from = chosen.from_date && `${chosen.from_date} ${chosen.from_time || "00:00"}`;
  const fires_before = chosen.until_date && `${chosen.until_date} ${chosen.until_time || "24:00"}`;
  const all = { key, key_prefix, dag_id, target_dag_id, throttle, client_id, fires_from, fires_before, ...chosen.bar, ...scope };
  return { ...Object.fromEntries(Object.entries(all).filter(([, value]) => value.trim())), timezone: zone() };
}
