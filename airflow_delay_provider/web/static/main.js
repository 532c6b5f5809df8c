// Loading what the view asks for, again and again.

import { download, followTheme, isFramed, link, root, stayWithHeading, zone } from "./airflow.js";
import { address, get, SLOW, SLOW_MS } from "./api.js";
import { openDetail, refreshDetail, showDetail } from "./detail.js";
import { byId, el, show } from "./dom.js";
import { fillFilters, mistakeInDates } from "./filters.js";
import { refreshHealth } from "./health.js";
import { showHolds } from "./holds.js";
import { afterLogin } from "./login.js";
import { notice } from "./parts.js";
import "./schedule.js";
import { showChart, showCounts, showThrottles } from "./summary.js";
import { showTable } from "./table.js";
import { setClock, tick } from "./time.js";
import { change, FILTERS, filtersInUse, keep, PAGE_SIZE, reader, scope, view, where } from "./view.js";

const REFRESH_MS = 3000;
const HEALTH_MS = 30_000;
const EXPORTS = { export: ["export", "delays.csv"], "export-history": ["export/history", "delays-history.csv"] };
const main = document.querySelector("main");
const reopenDialog = afterLogin();
const { scroll, open } = view;
let latest, timer, counted;
let hasLoaded = false;
let wasDown = false;

function allowExports(isAllowed) {
  for (const id of Object.keys(EXPORTS)) byId(id).disabled = !isAllowed;
}

/** Name the filters without which something would match. */
async function findCauses() {
  const used = filtersInUse();
  const pages = await Promise.all(used.map((label) => get("delays", { ...where({ ...view, ...FILTERS[label] }), limit: 1 })));
  return used.filter((_, index) => pages[index].delays.length);
}

async function load(isCurrent) {
  const filter = where();
  const { status, order_by, offset, span } = view;
  const page = await get("delays", { ...filter, status, order_by, offset, limit: PAGE_SIZE });
  if (!isCurrent()) return;
  const rows = page.delays;
  if (!rows.length && offset > 0) return change({ offset: 0 });
  setClock(page.now);
  reader.name = page.user;
  if (!isFramed) showTrail(rows.some((delay) => delay.run_exists));
  const isOnlyOne = scope.task_id && rows.length === 1 && !offset && status === "all" && !filtersInUse().length;
  const loadHolds = () => get("holds", scope).then(showHolds);
  if (isOnlyOne) return Promise.all([showDetail(byId("only"), rows[0].id), loadHolds(), refreshDetail()]).then(() => null);
  byId("schedule").hidden = !page.may_schedule;
  allowExports(rows.length > 0 && !mistakeInDates());
  show(byId("only"), null, () => []);
  // The rows do not wait for the counts, which take longer in a large ledger.
  if (rows.length) {
    const earlier = counted?.filter === JSON.stringify(filter) ? counted.counts : null;
    showTable(page, filter, earlier);
    showCounts(earlier);
  }
  const [counts, throttles, chart, causes] = await Promise.all([
    get("counts", filter),
    get("throttles", filter),
    // The chart keeps its span when one of its bars is chosen.
    !scope.run_id && get("chart", { ...filter, span, fires_from: null, fires_before: null }),
    !rows.length && findCauses(),
    loadHolds(),
    refreshDetail(),
  ]);
  if (!isCurrent()) return;
  counted = { filter: JSON.stringify(filter), counts };
  showCounts(counts);
  showThrottles(throttles);
  showTable(page, filter, counts, causes);
  if (chart) showChart(chart);
}

function showProblem(problem) {
  byId("problem").hidden = !problem;
  show(byId("problem"), problem?.message ?? null, () => problem && notice(problem));
}

/** Go back to where the reader was, once the page is as long as it was. */
function restore() {
  scrollTo(0, scroll);
  if (open) openDetail(open);
  reopenDialog();
  // A link can be followed before the scrolling has ended.
  for (const name of ["scrollend", "click"]) addEventListener(name, () => view.scroll === scrollY || keep({ scroll: scrollY }), true);
}

async function refresh() {
  clearTimeout(timer);
  const mine = (latest = { began: performance.now() });
  const slow = setTimeout(() => latest === mine && !wasDown && showProblem({ title: "Still loading", message: SLOW }), SLOW_MS);
  const problem = await load(() => latest === mine).catch((error) => error);
  clearTimeout(slow);
  if (latest !== mine) return;
  if (problem) allowExports(false);
  const isFirst = !hasLoaded && !problem;
  hasLoaded ||= !problem;
  const isDown = Boolean(problem?.isUnsure);
  if (isDown !== wasDown) refreshHealth();
  wasDown = isDown;
  byId("zone").textContent = `Times are in ${zone()}`;
  showProblem(problem);
  main.classList.toggle("stale", Boolean(problem));
  main.classList.toggle("blank", !hasLoaded && problem.status !== 422);
  if (isFirst) restore();
  // A slow ledger is asked less often, and a hidden page asks nothing.
  const pause = isDown ? REFRESH_MS : Math.min(Math.max(REFRESH_MS, 10 * (performance.now() - mine.began)), 60_000);
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

function showTrail(runExists) {
  const { dag_id, run_id, task_id } = scope;
  const step = (text, place, exists) => text && (dag_id && exists ? link(text, place) : el("span", {}, text));
  show(byId("trail"), runExists, () => [
    el("a", { href: root }, dag_id ? "Airflow" : "Back to Airflow"),
    step(dag_id, { dag_id }, true),
    step(run_id, { dag_id, run_id }, runExists),
    step(task_id, scope, runExists),
  ]);
}

const looks = { tab: isFramed && scope.dag_id, "of-dag": scope.dag_id, "of-run": scope.run_id };
for (const [name, isOn] of Object.entries(looks)) document.documentElement.classList.toggle(name, Boolean(isOn));

for (const [id, [path, fileName]] of Object.entries(EXPORTS)) {
  byId(id).addEventListener("click", () => download(address(path, { ...where(), status: view.status }), fileName));
}
addEventListener("viewchange", () => {
  fillFilters();
  refresh();
});
addEventListener("steered", refresh);
addEventListener("storage", (event) => event.key === "timezone" && dispatchEvent(new Event("viewchange")));
document.addEventListener("visibilitychange", () => document.hidden || refresh());

if (stayWithHeading()) {
  if (!isFramed) history.scrollRestoration = "manual";
  followTheme();
  if (!isFramed) showTrail(false);
  fillFilters();
  showCounts(null);
  setInterval(tick, 1000);
  setInterval(() => document.hidden || refreshHealth(), HEALTH_MS);
  refresh();
  refreshHealth();
}
