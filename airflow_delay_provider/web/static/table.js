// The table, its selection and its pages.

import { buttons } from "./actions.js";
import { link, zone } from "./airflow.js";
import { openDetail } from "./detail.js";
import { byId, el, number, plural, show } from "./dom.js";
import { badge, clientOf, targetLink, taskName } from "./parts.js";
import { countOf } from "./summary.js";
import { countdown, lateness, stamp } from "./time.js";
import { change, isFiltered, NO_FILTERS, PAGE_SIZE, scope, view } from "./view.js";

const selected = new Set();
let rows = [];

const noun = () => `${view.status === "error" ? "failed" : view.status} delay`.trim();
const steerable = () => rows.filter((delay) => delay.actions.length);

export function select(delays, isOn) {
  for (const delay of delays) selected[isOn ? "add" : "delete"](delay.id);
  showSelection();
}

function showSelection() {
  const chosen = steerable().filter((delay) => selected.has(delay.id));
  // What has left the page is no longer selected, so that nothing unseen is acted on.
  selected.clear();
  for (const delay of chosen) selected.add(delay.id);
  for (const delay of steerable()) byId(`select-${delay.id}`).checked = selected.has(delay.id);
  const isAll = chosen.length === steerable().length;
  Object.assign(byId("select-all") ?? {}, { checked: isAll, indeterminate: chosen.length > 0 && !isAll });
  show(byId("selection"), chosen, () =>
    chosen.length > 0 && [el("span", { class: "muted" }, `${chosen.length} selected`), buttons(chosen, "selection")],
  );
}

function checkbox(id, label, delays) {
  const onchange = (event) => select(delays, event.target.checked);
  return delays.length > 0 && el("input", { id, type: "checkbox", "aria-label": label, onchange });
}

function heading(text, column) {
  const direction = { [column]: "ascending", [`-${column}`]: "descending" }[view.order_by];
  const onclick = () => change({ order_by: direction === "ascending" ? `-${column}` : column });
  return el("th", { "aria-sort": direction }, el("button", { id: `sort-${column}`, class: "link", onclick }, text));
}

function timing(delay) {
  if (delay.status === "waiting") return countdown(delay.scheduled_at);
  return delay.status === "executed" && el("span", { class: "muted" }, `${lateness(delay.lateness_seconds)} late`);
}

function row(delay) {
  const { id, dag_id, run_id } = delay;
  const cell = (...children) => el("td", {}, children);
  const clipped = (tag, title, ...children) => el(tag, { class: "clip", title }, children);
  const open = el("button", { id: `open-${id}`, class: "link", title: "Show details", onclick: () => openDetail(id) }, `#${id}`);
  return el(
    "tr",
    {},
    cell(checkbox(`select-${id}`, `Select delay ${id}`, delay.actions.length ? [delay] : [])),
    cell(open),
    cell(badge(delay)),
    cell(timing(delay), el(delay.status === "waiting" || delay.status === "executed" ? "small" : "span", {}, stamp(delay.scheduled_at))),
    cell(clipped("div", delay.key, delay.key)),
    cell(
      clipped(
        "div",
        `${dag_id} / ${taskName(delay)}`,
        !scope.dag_id && [link(dag_id, { dag_id }, `dag-${id}`), " / "],
        link(taskName(delay), delay, `task-${id}`),
      ),
      delay.target_dag_id && clipped("small", delay.target_dag_id, "starts ", targetLink(delay, `target-${id}`)),
    ),
    !scope.run_id && cell(clipped("div", run_id, link(run_id, { dag_id, run_id }, `run-${id}`))),
    cell(clientOf(delay)),
    cell(buttons([delay], `row-${id}`, "plain")),
  );
}

function table() {
  const head = el(
    "tr",
    {},
    el("th", {}, checkbox("select-all", "Select all on this page", steerable())),
    [heading("Delay", "id"), heading("Status", "status"), heading("Due", "scheduled_at"), heading("Key", "key")],
    scope.dag_id ? el("th", {}, "Task") : heading("DAG / task", "dag_id"),
    [!scope.run_id && "Run", "Client", steerable().length ? "Actions" : " "].map((text) => text && el("th", {}, text)),
  );
  return el("table", { "aria-labelledby": "total" }, el("thead", {}, head), el("tbody", {}, rows.map(row)));
}

function empty(counts) {
  const panel = (title, ...rest) => el("div", { class: "empty panel" }, el("h2", {}, title), rest);
  const hint = (text) => el("p", { class: "muted" }, text);
  const offer = (text, changes) => el("button", { id: "offer", onclick: () => change(changes) }, text);
  const others = counts && view.status ? countOf(counts, "") : 0;
  if (others) {
    const title = `No ${noun()}s${isFiltered() ? " match" : ""}`;
    return panel(title, offer(`Show all statuses (${number(others)})`, { status: "" }));
  }
  if (isFiltered()) {
    return panel("No delays match", hint("A key or a DAG id must match whole, and by letter case."), offer("Show without filters", NO_FILTERS));
  }
  const owner = (scope.task_id && "This task") || (scope.run_id && "This run") || (scope.dag_id && "This DAG");
  return panel(
    owner ? `${owner} has no delays` : "No delays yet",
    hint("A delay appears here once a DelayOperator or DelayedRunOperator runs in a DAG that you may read."),
  );
}

function pager(hasMore) {
  const turn = (id, text, by, isPossible) => {
    const onclick = () => change({ offset: view.offset + by });
    return el("button", { id, disabled: !isPossible, onclick }, text);
  };
  return [
    turn("previous", "‹ Previous", -PAGE_SIZE, view.offset > 0),
    el("span", { class: "muted" }, `${number(view.offset + 1)} to ${number(view.offset + rows.length)}`),
    turn("next", "Next ›", PAGE_SIZE, hasMore),
  ];
}

export function showTable(page, counts) {
  rows = page.delays;
  const total = counts ? plural(countOf(counts, view.status), noun()) : "Delays";
  byId("total").textContent = total;
  byId("toolbar").hidden = !rows.length;
  show(byId("list"), rows.length ? [rows, view.order_by, zone()] : [counts, view], () => (rows.length ? table() : empty(counts)));
  show(byId("pager"), [view.offset, rows.length, page.has_more], () => (view.offset > 0 || page.has_more) && pager(page.has_more));
  showSelection();
}
