// The table, its pages, and what stands in its place when nothing matches.

import { buttons } from "./actions.js";
import { link, zone } from "./airflow.js";
import { mergedInto, openDetail } from "./detail.js";
import { byId, el, number, plural, show } from "./dom.js";
import { badge, clientOf, digestOf, isForecast, NO_TASK, origin, runLink, sentence, signalsOf, targetLink, taskLink } from "./parts.js";
import { checkbox, showSelection } from "./selection.js";
import { countOf } from "./summary.js";
import { countdown, lateness, stamp } from "./time.js";
import { change, FILTERS, filtersInUse, NO_FILTERS, PAGE_SIZE, scope, view } from "./view.js";

const noun = () => `${{ error: "failed", all: "" }[view.status] ?? view.status} delay`.trim();
const steerable = (rows) => rows.filter((delay) => delay.actions.length);

function heading(text, column) {
  const direction = { [column]: "ascending", [`-${column}`]: "descending" }[view.order_by];
  const onclick = () => change({ order_by: direction === "ascending" ? `-${column}` : column });
  return el("th", { "aria-sort": direction }, el("button", { id: `sort-${column}`, class: "link", onclick }, text));
}

/** When it goes, by the server's forecast, or else what became of it. */
function timing(delay) {
  const muted = (...words) => el("span", { class: "muted" }, words);
  if (delay.will_expire) return el("span", { class: "expiring" }, "expires ", countdown(delay.expires_at));
  if (delay.fires_at) return [delay.executed_at && "starts ", countdown(delay.fires_at, isForecast(delay) && Boolean(delay.throttle))];
  if (delay.expired) return muted("expired ", countdown(delay.closed_at));
  if (!delay.executed_at || delay.status === "cancelled") return null;
  if (delay.waiting_because) return ["fired ", countdown(delay.executed_at)];
  return muted(delay.signalled_at ? "by a signal" : `${lateness(delay.lateness_seconds)} late`);
}

/** The deadline says that it is one wherever the line above it counts to another moment. */
function due(delay) {
  const above = timing(delay);
  const isOther = isForecast(delay) || delay.will_expire || delay.expired;
  return [above, el(above ? "small" : "span", {}, isOther && "due ", stamp(delay.scheduled_at))];
}

function remarks(delay) {
  const hasFailed = delay.status === "error";
  const isNotable = hasFailed || delay.waiting_because || delay.paused_dag_id || delay.starting || delay.will_expire || isForecast(delay);
  const found = [
    hasFailed && delay.error_message,
    delay.held && delay.waiting_because,
    isNotable && sentence(delay.what_next),
    delay.merged_into_id && mergedInto(delay, `merged-${delay.id}`),
  ];
  return found.filter(Boolean).map((words) => el("small", { class: "wrap why" }, words));
}

/** The options of flow control that a delay has. */
function traits(delay) {
  const { id, throttle } = delay;
  const found = [
    signalsOf(delay),
    delay.collects && `digest of ${digestOf(delay)}`,
    throttle && ["throttle ", el("button", { id: `of-throttle-${id}`, class: "link", onclick: () => change({ throttle }) }, throttle)],
    delay.expires_at && !delay.will_expire && (delay.status === "waiting" || delay.stalled) && ["expires ", countdown(delay.expires_at)],
  ].filter(Boolean);
  return found.length > 0 && el("small", { class: "traits" }, found.map((each) => el("span", {}, each)));
}

function row(delay) {
  const { id, dag_id, run_id } = delay;
  const cell = (kind, ...children) => el("td", { class: kind }, children);
  const clipped = (tag, title, ...children) => el(tag, { class: "clip", title }, children);
  const open = el("button", { id: `open-${id}`, class: "link", title: "Show details", onclick: () => openDetail(id) }, `#${id}`);
  const ofDag = dag_id !== scope.dag_id && [link(dag_id, { dag_id }, `dag-${id}`), " / "];
  return el(
    "tr",
    {},
    cell("tick", checkbox(`select-${id}`, `Select delay ${id}`, steerable([delay]))),
    cell("id", open),
    cell("state", badge(delay)),
    cell("due", due(delay)),
    cell("key", el("div", { class: "wrap", title: delay.key }, delay.key), traits(delay)),
    cell(
      "origin",
      run_id && clipped("div", origin(delay), ofDag, taskLink(delay, `task-${id}`)),
      delay.target_dag_id && clipped("div", delay.target_dag_id, "starts ", targetLink(delay, `target-${id}`)),
      !scope.run_id && clipped("small", run_id, run_id ? runLink(delay, `run-${id}`) : NO_TASK),
      remarks(delay),
    ),
    cell("client", clientOf(delay)),
    cell("actions", buttons([delay], `row-${id}`, "plain")),
  );
}

function table(rows) {
  const head = el(
    "tr",
    {},
    el("th", {}, checkbox("select-all", "Select all on this page", steerable(rows))),
    [heading("Delay", "id"), heading("Status", "status"), heading("Due", "scheduled_at"), heading("Key", "key")],
    scope.dag_id ? el("th", {}, scope.run_id ? "Task" : "Task and run") : heading("DAG, task and run", "dag_id"),
    ["Client", steerable(rows).length ? "Actions" : " "].map((text) => el("th", { class: "fixed" }, text)),
  );
  return el("table", { "aria-labelledby": "total" }, el("thead", {}, head), el("tbody", {}, rows.map(row)));
}

/** `causes` are the filters of which each alone keeps the list empty. */
function empty(counts, causes) {
  const panel = (title, ...rest) => el("div", { class: "empty panel" }, el("h2", {}, title), rest);
  const hint = (text) => el("p", { class: "muted" }, text);
  const offer = (text, changes) => el("button", { onclick: () => change(changes) }, text);
  const used = filtersInUse();
  if (countOf(counts, "all")) {
    const title = `No ${noun()}s${used.length ? " match" : ""}`;
    return panel(title, offer(`Show all statuses (${number(countOf(counts, "all"))})`, { status: "all" }));
  }
  if (used.length) {
    const named = causes.length ? causes : used;
    return panel(
      `No delays match the filter${named.length > 1 ? "s" : ""} ${named.join(" and ")}`,
      named.some((label) => /Key|DAG/.test(label)) && hint("Letter case counts. A key or a DAG id must match whole."),
      causes.length ? causes.map((label) => offer(`Show without ${label}`, FILTERS[label])) : offer("Show without filters", NO_FILTERS),
    );
  }
  const owner = (scope.task_id && "This task") || (scope.run_id && "This run") || (scope.dag_id && "This DAG");
  return panel(
    owner ? `${owner} has no delays` : "No delays yet",
    hint("A delay appears here once a DelayOperator or DelayedRunOperator runs in a DAG that you may read."),
  );
}

function pager({ delays, has_more }) {
  const turn = (id, text, by, isPossible) => {
    const onclick = () => {
      change({ offset: view.offset + by });
      byId("results").scrollIntoView();
    };
    return el("button", { id, disabled: !isPossible, onclick }, text);
  };
  return [
    turn("previous", "‹ Previous", -PAGE_SIZE, view.offset > 0),
    el("span", { class: "muted" }, `${number(view.offset + 1)} to ${number(view.offset + delays.length)}`),
    turn("next", "Next ›", PAGE_SIZE, has_more),
  ];
}

/** Describe all that an action can take. The API refuses "every waiting delay" as too wide. */
function matches(filter, counts) {
  if (!counts || view.status === "executed") return null;
  const status = view.status === "all" ? "waiting" : view.status;
  const isNarrow = status !== "waiting" || Object.keys(filter).some((name) => name !== "timezone");
  const noun = view.status === "all" ? "waiting" : "matching";
  return { count: counts[status], noun, where: isNarrow ? { ...filter, status } : null };
}

export function showTable(page, filter, counts, causes) {
  // The table does not show `remaining`, which differs in every answer and so would rebuild it each time.
  const rows = page.delays.map(({ remaining, ...shown }) => shown);
  byId("total").textContent = counts ? plural(countOf(counts, view.status), noun()) : "Delays";
  const model = rows.length ? [rows, view.order_by, zone()] : [countOf(counts, "all"), view.status, filtersInUse(), causes];
  show(byId("list"), model, () => (rows.length ? table(rows) : empty(counts, causes)));
  show(byId("pager"), [view.offset, rows.length, page.has_more], () => (view.offset > 0 || page.has_more) && pager(page));
  showSelection(steerable(rows), matches(filter, counts));
}
