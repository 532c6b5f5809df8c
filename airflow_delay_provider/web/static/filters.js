// The form of filters.

import { dagIds } from "./api.js";
import { byId, el, show } from "./dom.js";
import { range } from "./time.js";
import { change, FILTERS, filtersInUse, NO_FILTERS, view } from "./view.js";

const form = byId("filters");
let typing;

/** A browser gives a half-typed date as empty, which would pass for no filter. */
function warnOfHalfDates() {
  const isHalf = (end) => {
    const [date, time] = [form[`${end}_date`], form[`${end}_time`]];
    return date.validity.badInput || time.validity.badInput || (time.value && !date.value);
  };
  const ends = ["from", "until"].filter(isHalf);
  byId("filter-note").textContent = ends.map((end) => `Due ${end} is incomplete. Give a whole date, and a whole time or none.`).join(" ");
}

export function fillFilters() {
  for (const input of form.querySelectorAll("input")) if (input.value !== view[input.name]) input.value = view[input.name];
  byId("span").value = view.span;
  const chip = (label, text) =>
    el("button", { type: "button", title: "Remove this filter", onclick: () => change(FILTERS[label]) }, `${text} ✕`);
  const chips = { "Chart bar": view.bar && `Due ${range(view.bar)}`, "Starts DAG": view.target_dag_id && `Starts ${view.target_dag_id}` };
  show(byId("chips"), chips, () => Object.entries(chips).map(([label, text]) => text && chip(label, text)));
  warnOfHalfDates();
  byId("clear").disabled = !filtersInUse().length && !byId("filter-note").textContent;
}

async function suggestDags() {
  // Suggestions are a convenience: the filter works without them.
  const ids = await dagIds(form.dag_id.value.trim()).catch(() => []);
  show(byId("dags"), ids, () => ids.map((value) => el("option", { value })));
}

form.addEventListener("input", ({ target }) => {
  view[target.name] = target.value;
  if (["date", "time"].includes(target.type)) view.bar = null;
  clearTimeout(typing);
  typing = setTimeout(() => {
    change({});
    if (target === form.dag_id) suggestDags();
  }, 350);
});
form.addEventListener("keyup", fillFilters);
form.dag_id.addEventListener("focus", suggestDags);
byId("clear").addEventListener("click", () => {
  form.reset();
  change(NO_FILTERS);
});
byId("span").addEventListener("change", (event) => change({ span: event.target.value, offset: view.offset }));
