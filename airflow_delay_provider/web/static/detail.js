// One delay in full: in a drawer, or in place of the table on a task instance's tab.

import { buttons } from "./actions.js";
import { link, zone } from "./airflow.js";
import { get } from "./api.js";
import { byId, el, plural, show } from "./dom.js";
import { badge, clientOf, notice, targetLink, taskName } from "./parts.js";
import { countdown, lateness, stamp } from "./time.js";

const SETS_DEADLINE = ["armed", "replaced", "moved", "resumed"];
const drawer = byId("drawer");
let openId;

function facts(delay) {
  const { dag_id, run_id, target_dag_id, target_run_id } = delay;
  const hasStarted = target_dag_id && delay.status === "executed";
  const lines = {
    Due: [stamp(delay.scheduled_at), delay.status === "waiting" && [", ", countdown(delay.scheduled_at)]],
    Executed: delay.executed_at && `${stamp(delay.executed_at)}, ${lateness(delay.lateness_seconds)} late`,
    Ended: !delay.executed_at && delay.closed_at && stamp(delay.closed_at),
    Armed: `${stamp(delay.created_at)}, for ${plural(delay.delay_amount, delay.delay_unit.slice(0, -1))}`,
    Key: delay.key,
    Client: clientOf(delay),
    DAG: link(dag_id, { dag_id }, "detail-dag"),
    Run: link(run_id, { dag_id, run_id }, "detail-run"),
    Task: link(taskName(delay), delay, "detail-task"),
    "Next task": delay.next_module,
    "Starts DAG": target_dag_id && targetLink({ target_dag_id }, "detail-target"),
    "Started run": hasStarted && link(target_run_id, { dag_id: target_dag_id, run_id: target_run_id }, "detail-started"),
  };
  return el("dl", {}, Object.entries(lines).map(([name, value]) => value && [el("dt", {}, name), el("dd", {}, value)]));
}

function remarks(delay) {
  const remark = (tone, title, text) => text && el("div", { class: `notice ${tone}` }, el("strong", {}, title), text);
  const isCancelled = delay.status === "cancelled";
  const cause = delay.history.findLast((line) => SETS_DEADLINE.includes(line.action));
  return [
    remark(isCancelled ? "cancelled" : "bad", isCancelled ? "Why it was cancelled" : "Error", delay.error_message),
    remark("overdue", "Past its deadline", delay.overdue && "Run “airflow delays check” to see what holds it up."),
    remark("", "Why the deadline moved", cause?.reason),
  ];
}

function historyLine(line) {
  const [from, to] = [line.old_scheduled_at, line.new_scheduled_at].map((moment) => moment && stamp(moment));
  return el(
    "li",
    {},
    el("p", {}, el("strong", {}, line.action), ` by ${line.actor}`),
    el("p", { class: "muted" }, stamp(line.happened_at), to && ` · due ${from && from !== to ? `${from} → ` : ""}${to}`),
    line.reason && el("p", {}, line.reason),
  );
}

function data(delay) {
  if (delay.data === null) return el("p", { class: "muted" }, "Seeing the data needs the right to read this DAG's XComs.");
  if (!Object.keys(delay.data).length) return el("p", { class: "muted" }, "This delay carries no data.");
  return el("pre", { id: "detail-data", tabindex: 0 }, JSON.stringify(delay.data, null, 2));
}

export async function showDetail(container, id) {
  const delay = await get(`delays/${id}`).catch((problem) => problem);
  if (drawer.contains(container) && id !== openId) return;
  if (delay instanceof Error) return show(container, delay.message, () => el("div", { class: "notice bad" }, notice(delay)));
  show(container, [delay, zone()], () => [
    el("div", { class: "row" }, el("h2", {}, `Delay #${id}`), badge(delay)),
    delay.actions.length > 0 && el("div", { class: "row" }, buttons([delay], "detail")),
    remarks(delay),
    facts(delay),
    el("section", {}, el("h3", {}, "Data"), data(delay)),
    el("section", {}, el("h3", {}, "History"), el("ol", { class: "history" }, delay.history.map(historyLine))),
  ]);
}

export const refreshDetail = () => drawer.open && showDetail(byId("detail"), openId);

export function openDetail(id) {
  openId = id;
  show(byId("detail"), null, () => el("p", { class: "muted" }, "Loading…"));
  drawer.showModal();
  refreshDetail();
}

// The backdrop counts as the dialog, but lies to the left of it.
drawer.addEventListener("mousedown", (event) => event.target === drawer && event.offsetX < 0 && drawer.close());
// The button that opened the drawer may have been rebuilt since.
drawer.addEventListener("close", () => byId(`open-${openId}`)?.focus({ preventScroll: true }));
