// Loading what the view asks for, again and again.

import { followTheme, isFramed, link, root, zone } from "./airflow.js";
import { dagIds, get } from "./api.js";
import { refreshDetail, showDetail } from "./detail.js";
import { byId, el, show } from "./dom.js";
import { notice } from "./parts.js";
import { showChart, showCounts } from "./summary.js";
import { select, showTable } from "./table.js";
import { setClock, tick } from "./time.js";
import { change, filters, isFiltered, NO_FILTERS, PAGE_SIZE, scope, view } from "./view.js";

const REFRESH_MS = 3000;
const form = byId("filters");
const main = document.querySelector("main");
let latest, timer, typing, counts;
let hasLoaded = false;

async function load(isCurrent) {
  const where = { ...filters(), ...scope, timezone: zone() };
  const { status, order_by, offset, span } = view;
  const page = await get("delays", { ...where, status, order_by, offset, limit: PAGE_SIZE });
  if (!isCurrent()) return;
  if (!page.delays.length && offset > 0) return change({ offset: 0 });
  setClock(page.now);
  if (scope.task_id && page.delays.length === 1) return showDetail(byId("only"), page.delays[0].id);
  show(byId("only"), null, () => []);
  // The rows do not wait for the counts, which take longer in a large ledger.
  if (page.delays.length) {
    showTable(page, counts);
    showCounts(counts);
  }
  const [fresh, chart] = await Promise.all([
    get("counts", where),
    // The chart keeps its span when one of its bars is chosen.
    !scope.run_id && get("chart", { ...where, span, due_from: null, due_before: null }),
    refreshDetail(),
  ]);
  if (!isCurrent()) return;
  counts = fresh;
  showCounts(counts);
  showTable(page, counts);
  if (chart) showChart(chart);
}

async function refresh() {
  clearTimeout(timer);
  const mine = (latest = { began: performance.now() });
  const problem = await load(() => latest === mine).catch((error) => error);
  if (latest !== mine) return;
  hasLoaded ||= !problem;
  byId("zone").textContent = `Times are in ${zone()}`;
  byId("problem").hidden = !problem;
  show(byId("problem"), problem?.message ?? null, () => problem && notice(problem));
  main.classList.toggle("stale", Boolean(problem));
  main.classList.toggle("blank", !hasLoaded && problem.status !== 422);
  // A slow ledger is asked less often, and a hidden page asks nothing.
  const pause = Math.min(Math.max(REFRESH_MS, 10 * (performance.now() - mine.began)), 60_000);
  timer = setTimeout(() => document.hidden || refresh(), pause);
}

function fillForm() {
  for (const name of Object.keys(NO_FILTERS)) if (form[name].value !== view[name]) form[name].value = view[name];
  byId("span").value = view.span;
  byId("clear").disabled = !isFiltered();
}

async function suggestDags() {
  // Suggestions are a convenience: the filter works without them.
  const ids = await dagIds(form.dag_id.value.trim()).catch(() => []);
  show(byId("dags"), ids, () => ids.map((value) => el("option", { value })));
}

function showTrail() {
  const { dag_id, run_id, task_id } = scope;
  show(byId("trail"), scope, () => [
    el("a", { href: root }, dag_id ? "Airflow" : "Back to Airflow"),
    dag_id && link(dag_id, { dag_id }),
    run_id && link(run_id, { dag_id, run_id }),
    task_id && link(task_id, scope),
  ]);
}

const looks = { tab: isFramed && scope.dag_id, "of-dag": scope.dag_id, "of-run": scope.run_id, "of-task": scope.task_id };
for (const [name, isOn] of Object.entries(looks)) document.documentElement.classList.toggle(name, Boolean(isOn));

form.addEventListener("input", (event) => {
  view[event.target.name] = event.target.value;
  clearTimeout(typing);
  typing = setTimeout(() => {
    change({});
    if (event.target === form.dag_id) suggestDags();
  }, 350);
});
form.dag_id.addEventListener("focus", suggestDags);
byId("clear").addEventListener("click", () => change(NO_FILTERS));
byId("span").addEventListener("change", (event) => change({ span: event.target.value, offset: view.offset }));
addEventListener("viewchange", () => {
  fillForm();
  refresh();
});
addEventListener("steered", (event) => {
  select(event.detail, false);
  refresh();
});
addEventListener("storage", (event) => event.key === "timezone" && refresh());
document.addEventListener("visibilitychange", () => document.hidden || refresh());

followTheme();
if (!isFramed) showTrail();
fillForm();
showCounts(null);
setInterval(tick, 1000);
refresh();
