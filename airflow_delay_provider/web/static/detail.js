// One delay in full: in a drawer, or in place of the table on a task instance's tab.

import { buttons } from "./actions.js";
import { link, zone } from "./airflow.js";
import { get } from "./api.js";
import { byId, el, plural, show } from "./dom.js";
import { openModal } from "./messages.js";
import { badge, clientOf, digestOf, isForecast, NO_TASK, notice, runLink, sentence, signalsOf, startedRunLink, targetLink, taskLink } from "./parts.js";
import { countdown, inHours, inWords, lateness, stamp } from "./time.js";
import { keep, view } from "./view.js";

const SETS_DEADLINE = ["armed", "replaced", "moved", "resumed"];
const WORK_STATES = { none: "not started", deleted: "no longer in Airflow" };
const drawer = byId("drawer");

function facts(delay) {
  const { dag_id, run_id, target_dag_id } = delay;
  const deleted = (exists) => !exists && el("span", { class: "muted" }, " (deleted)");
  const hasStarted = target_dag_id && delay.status === "executed";
  const isToCome = delay.status === "waiting" || (delay.status === "executed" && !delay.started_at);
  const withCountdown = (moment) => [stamp(moment), ", ", countdown(moment)];
  const lines = {
    Due: delay.status === "waiting" && !isForecast(delay) && !delay.will_expire ? withCountdown(delay.scheduled_at) : stamp(delay.scheduled_at),
    "Time left": delay.remaining > 0 && inHours(delay.remaining),
    Expected: isForecast(delay) && withCountdown(delay.fires_at),
    Expires: delay.expires_at && isToCome && [withCountdown(delay.expires_at), delay.will_expire ? ", before it can go" : ", unless its work has started"],
    Fired: delay.executed_at && [stamp(delay.executed_at), delay.started_at && `, ${lateness(delay.lateness_seconds)} late`],
    "Work started": delay.started_at && stamp(delay.started_at),
    "Work state": delay.status === "executed" && delay.work_state && (WORK_STATES[delay.work_state] ?? delay.work_state.replaceAll("_", " ")),
    [delay.expired ? "Expired" : "Ended"]: delay.status !== "executed" && delay.closed_at && stamp(delay.closed_at),
    Armed: `${stamp(delay.created_at)}, for ${inWords(delay.delay_amount, delay.delay_unit)}`,
    Key: delay.key,
    Client: clientOf(delay),
    Hold: delay.hold_id && `#${delay.hold_id}, until ${stamp(delay.held_until)}`,
    Throttle: delay.throttle,
    DAG: run_id && link(dag_id, { dag_id }, "detail-dag"),
    Run: run_id && [runLink(delay, "detail-run"), deleted(delay.run_exists)],
    Task: run_id ? taskLink(delay, "detail-task") : `None. ${NO_TASK}.`,
    "Next task": delay.next_module,
    "On a signal": delay.on_signal,
    Signals: signalsOf(delay),
    "Signalled by": delay.signal_senders?.some(Boolean) && delay.signal_senders.map((name) => name ?? "(no name)").join(", "),
    Digest: delay.collects && [digestOf(delay), delay.digest_cap_at && `, until ${stamp(delay.digest_cap_at)} at the latest`],
    "Starts DAG": target_dag_id && targetLink({ target_dag_id }, "detail-target"),
    "Started run": hasStarted && [startedRunLink(delay, "detail-started"), deleted(delay.target_run_exists)],
  };
  return el("dl", {}, Object.entries(lines).map(([name, value]) => value && [el("dt", {}, name), el("dd", {}, value)]));
}

export function mergedInto({ merged_into_id }, id) {
  const digest = el("button", { id, class: "link", onclick: () => openDetail(merged_into_id) }, `delay #${merged_into_id}`);
  return ["Its item went into the digest of ", digest, ", and goes with that."];
}

function remarks(delay) {
  const remark = (tone, title, text) => text && el("div", { class: `notice ${tone}` }, el("strong", {}, title), text);
  const cause = delay.history.findLast((line) => SETS_DEADLINE.includes(line.action));
  const needsHelp = delay.stalled || delay.overdue || delay.paused_dag_id || delay.will_expire || delay.work_state?.endsWith("failed");
  const hasEnded = !delay.actions.length && delay.closed_at && (delay.started_at || delay.status !== "executed");
  const next = delay.merged_into_id ? mergedInto(delay, "detail-merged") : sentence(delay.what_next);
  return [
    remark(needsHelp ? "warning" : "", hasEnded ? "What became of it" : "What happens next", next),
    remark("cancelled", "Why it was cancelled", delay.shown_status === "cancelled" && !delay.merged_into_id && delay.error_message),
    remark("bad", delay.nothing_followed ? "Nothing followed" : "Error", delay.status === "error" && delay.error_message),
    remark("held", "Why it waits", delay.held && delay.waiting_because),
    remark("", "Why the deadline moved", cause?.reason),
  ];
}

function historyLine(line) {
  const [from, to] = [line.old_scheduled_at, line.new_scheduled_at].map((moment) => moment && stamp(moment));
  const due = to ? `${from && from !== to ? `${from} → ` : ""}${to}` : line.action === "executed" && from;
  return el(
    "li",
    {},
    el("p", {}, el("strong", {}, line.action), ` by ${line.actor}`),
    el("p", { class: "muted" }, stamp(line.happened_at), due && ` · due ${due}`),
    line.target_run_id && el("p", {}, `Started ${line.target_dag_id}, run `, startedRunLink(line)),
    line.reason && el("p", {}, line.reason),
  );
}

function data(delay) {
  if (delay.data === null) return el("p", { class: "muted" }, "Seeing the data needs the right to read this DAG's XComs.");
  if (!Object.keys(delay.data).length) return el("p", { class: "muted" }, "This delay carries no data.");
  return el("pre", { id: "detail-data", tabindex: 0 }, JSON.stringify(delay.data, null, 2));
}

const listOf = (title, items) =>
  items?.length > 0 &&
  el(
    "section",
    {},
    el("h3", {}, title),
    el("pre", { tabindex: 0 }, items.map((item) => JSON.stringify(item, null, items.length > 1 ? 0 : 2)).join("\n")),
  );

export async function showDetail(container, id) {
  const delay = await get(`delays/${id}`).catch((problem) => problem);
  if (drawer.contains(container) && id !== view.open) return;
  if (delay instanceof Error) return show(container, delay.message, () => el("div", { class: "notice bad" }, notice(delay)));
  // `remaining` differs in every answer. Rebuilding for that would reset the reader's scrolling and selection.
  show(container, [{ ...delay, remaining: inHours(delay.remaining) }, zone()], () => [
    el("div", { class: "row" }, el("h2", {}, `Delay #${id}`), badge(delay)),
    delay.actions.length > 0 && el("div", { class: "row" }, buttons([delay], "detail")),
    remarks(delay),
    facts(delay),
    el("section", {}, el("h3", {}, "Data"), data(delay)),
    listOf(delay.signals_needed > 1 ? "Signals" : "Signal", delay.signals),
    listOf(`Digest of ${plural(delay.collected?.length ?? 0, "item")}, oldest first`, delay.collected),
    el("section", {}, el("h3", {}, "History"), el("ol", { class: "history" }, delay.history.map(historyLine))),
  ]);
}

export const refreshDetail = () => drawer.open && showDetail(byId("detail"), view.open);

export function openDetail(id) {
  keep({ open: id });
  show(byId("detail"), null, () => el("p", { class: "muted" }, "Loading…"));
  if (!drawer.open) openModal(drawer);
  refreshDetail();
}

// The backdrop counts as the dialog, but lies to the left of it.
drawer.addEventListener("mousedown", (event) => event.target === drawer && event.offsetX < 0 && drawer.close());
drawer.addEventListener("close", () => {
  // The button that opened the drawer may have been rebuilt since.
  byId(`open-${view.open}`)?.focus({ preventScroll: true });
  if (!drawer.open) keep({ open: null });
});
