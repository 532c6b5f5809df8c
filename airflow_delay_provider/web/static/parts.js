// The pieces that the table and the detail share.

import { link } from "./airflow.js";
import { el } from "./dom.js";

export function badge(delay) {
  const state = (delay.overdue && "overdue") || (delay.starting && "starting") || delay.status;
  return el("span", { class: `badge ${state}` }, state);
}

export const taskName = (delay) => delay.task_id + (delay.map_index < 0 ? "" : `[${delay.map_index}]`);
export const clientOf = (delay) => JSON.stringify(delay.client_id);

/** The run that a delayed run has started, or its DAG until then. */
export function targetLink(delay, id) {
  const run_id = delay.status === "executed" && delay.target_run_id;
  return link(delay.target_dag_id, { dag_id: delay.target_dag_id, run_id }, id);
}

export const notice = (problem) => [
  el("strong", {}, problem.title),
  problem.message,
  problem.status === 503 && problem.code && el("span", { class: "muted" }, ` (${problem.code})`),
];
