// What the reader has chosen to look at. It outlasts a visit to another page.

const given = new URLSearchParams(location.search);
const pick = (names) => Object.fromEntries([...given].filter(([name]) => names.includes(name)));

/** The DAG, run or task instance whose tab this is. */
export const scope = pick(["dag_id", "run_id", "task_id", "map_index"]);
// Airflow leaves its placeholder in the address of a task that is not mapped.
if (scope.map_index === "{MAP_INDEX}") delete scope.map_index;

export const NO_FILTERS = { key: "", dag_id: "", client_id: "", due_from: "", due_before: "" };
export const PAGE_SIZE = 50;

/** What waits is best seen soonest first, and what has ended latest first. */
export const orderFor = (status) => (["waiting", "overdue"].includes(status) ? "scheduled_at" : "-scheduled_at");

const place = `delays${location.search}`;
const status = given.get("status") ?? (scope.run_id ? "" : "waiting");

export const view = {
  ...NO_FILTERS,
  ...pick(["key", "client_id"]),
  status,
  order_by: orderFor(status),
  offset: 0,
  span: "day",
  ...JSON.parse(sessionStorage.getItem(place)),
};

export function change(changes) {
  Object.assign(view, { offset: 0 }, changes);
  sessionStorage.setItem(place, JSON.stringify(view));
  dispatchEvent(new Event("viewchange"));
}

export const filters = () => Object.fromEntries(Object.keys(NO_FILTERS).map((name) => [name, view[name].trim()]));
export const isFiltered = () => Object.values(filters()).some(Boolean);
