// The pieces that the table, the detail and the dialogs share.

import { link, logIn } from "./airflow.js";
import { el, number, plural } from "./dom.js";
import { INSTANT, stamp } from "./time.js";

export const badge = ({ shown_status }) => el("span", { class: `badge ${shown_status}` }, shown_status.replace("_", " "));

const taskName = (delay) => delay.task_id + (delay.map_index < 0 ? "" : `[${delay.map_index}]`);
export const clientOf = (delay) => JSON.stringify(delay.client_id);
export const NO_TASK = "Scheduled by a user";
export const origin = (delay) =>
  delay.run_id ? `${delay.dag_id} / ${taskName(delay)}, run ${delay.run_id}` : `Starts ${delay.target_dag_id}`;

/** A sentence of the server's, with its `names` marked and its times in the reader's zone. */
export const sentence = (text) =>
  text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part.replace(INSTANT, (moment) => stamp(moment))));

export const paragraph = (text) => text && el("p", {}, sentence(text));
export const caution = (text) => (text ? el("p", { class: "caution" }, sentence(text)) : null);
export const ifPaused = ({ paused_dag_id }) => caution(paused_dag_id && `\`${paused_dag_id}\` is paused, so nothing starts until it is unpaused.`);

export const signalsOf = (delay) => delay.signals_needed > 1 && `${delay.signals_received} of ${delay.signals_needed} signals`;

/** Whether something moves it from its deadline: a hold, its window or its throttle. */
export const isForecast = ({ fires_at, scheduled_at }) => Boolean(fires_at) && fires_at !== scheduled_at;

export function digestOf({ collects, digest_count, digest_max_items }) {
  return collects && (digest_max_items ? `${number(digest_count)} of ${plural(digest_max_items, "item")}` : plural(digest_count, "item"));
}

/** A delay as a dialog names it. */
export const line = (delay, ...more) => [el("b", {}, `#${delay.id}`), " ", delay.key, el("small", {}, origin(delay)), more];

// A run that Airflow no longer has is named, but not linked.
export const taskLink = (delay, id) => (delay.run_exists ? link(taskName(delay), delay, id) : taskName(delay));
export const runLink = ({ dag_id, run_id, run_exists }, id) => (run_exists ? link(run_id, { dag_id, run_id }, id) : run_id);
export const startedRunLink = ({ target_dag_id, target_run_id, target_run_exists }, id) =>
  runLink({ dag_id: target_dag_id, run_id: target_run_id, run_exists: target_run_exists }, id);

/** The run that a delayed run has started, or else its DAG. */
export function targetLink(delay, id) {
  const run_id = delay.target_run_exists && delay.target_run_id;
  return link(delay.target_dag_id, { dag_id: delay.target_dag_id, run_id }, id);
}

export const notice = (problem) => [
  el("strong", {}, problem.title),
  sentence(problem.message),
  problem.status === 401 && el("p", {}, el("button", { type: "button", onclick: logIn }, "Log in")),
  problem.status === 503 && problem.code && el("span", { class: "muted" }, ` (${problem.code})`),
];
