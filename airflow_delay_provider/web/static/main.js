// Loading what the view asks for, again and again.

import { download, followTheme, isFramed, link, root, stayWithHeading, zone } from "./airflow.js";
import { address, get } from "./api.js";
import { refreshDetail, showDetail } from "./detail.js";
import { byId, el, show } from "./dom.js";
import { fillFilters } from "./filters.js";
import { refreshHealth } from "./health.js";
import { showHolds } from "./holds.js";
import { notice } from "./parts.js";
import { showChart, showCounts } from "./summary.js";
import { showTable } from "./table.js";
import { setClock, tick } from "./time.js";
import { change, FILTERS, filtersInUse, PAGE_SIZE, scope, view, where } from "./view.js";

const REFRESH_MS = 3000;
const HEALTH_MS = 30_000;
const main = document.querySelector("main");
let latest, timer, counted;
let hasLoaded = false;
let wasDown = false;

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
  if (!isFramed) showTrail(rows.some((delay) => delay.run_exists));
  const isOnlyOne = scope.task_id && rows.length === 1 && !offset && status === "all" && !filtersInUse().length;
  if (isOnlyOne) return Promise.all([showDetail(byId("only"), rows[0].id), refreshDetail()]).then(() => null);
  show(byId("only"), null, () => []);
  // The rows do not wait for the counts, which take longer in a large ledger.
  if (rows.length) {
    const earlier = counted?.filter === JSON.stringify(filter) ? counted.counts : null;
    showTable(page, filter, earlier);
    showCounts(earlier);
  }
  const [counts, holds, chart, causes] = await Promise.all([
    get("counts", filter),
    get("holds"),
    // The chart keeps its span when one of its bars is chosen.
    !scope.run_id && get("chart", { ...filter, span, due_from: null, due_before: null }),
    !rows.length && findCauses(),
    refreshDetail(),
  ]);
  if (!isCurrent()) return;
  counted = { filter: JSON.stringify(filter), counts };
  showCounts(counts);
  showHolds(holds);
  showTable(page, filter, counts, causes);
  if (chart) showChart(chart);
}

async function refresh() {
  clearTimeout(timer);
  const mine = (latest = { began: performance.now() });
  const problem = await load(() => latest === mine).catch((error) => error);
  if (latest !== mine) return;
  hasLoaded ||= !problem;
  const isDown = Boolean(problem?.isUnsure);
  if (isDown !== wasDown) refreshHealth();
  wasDown = isDown;
  byId("zone").textContent = `Times are in ${zone()}`;
  byId("problem").hidden = !problem;
  show(byId("problem"), problem?.message ?? null, () => problem && notice(problem));
  main.classList.toggle("stale", Boolean(problem));
  main.classList.toggle("blank", !hasLoaded && problem.status !== 422);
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

byId("export").addEventListener("click", () => download(address("export", { ...where(), status: view.status })));
addEventListener("viewchange", () => {
  fillFilters();
  refresh();
});
addEventListener("steered", refresh);
addEventListener("storage", (event) => event.key === "timezone" && dispatchEvent(new Event("viewchange")));
document.addEventListener("visibilitychange", () => document.hidden || refresh());

if (stayWithHeading()) {
  followTheme();
  if (!isFramed) showTrail(false);
  fillFilters();
  showCounts(null);
  setInterval(tick, 1000);
  setInterval(() => document.hidden || refreshHealth(), HEALTH_MS);
  refresh();
  refreshHealth();
}
