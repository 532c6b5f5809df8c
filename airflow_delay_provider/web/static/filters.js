// The form of filters.

import { dagIds } from "./api.js";
import { byId, el, show } from "./dom.js";
import { range } from "./time.js";
import { change, FILTERS, filtersInUse, NO_FILTERS, view, where } from "./view.js";

const form = byId("filters");
let typing;

/** A browser gives a half-typed date as empty, which would pass for no filter. */
function isHalf(end) {
  const [date, time] = [form[`${end}_date`], form[`${end}_time`]];
  return date.validity.badInput || time.validity.badInput || (time.value && !date.value);
}

/** What is wrong with the dates, or an empty text. */
export function mistakeInDates() {
  const { fires_from, fires_before } = where({ ...view, bar: null });
  if (fires_from >= fires_before) return "Due until is not after Due from, so nothing can match. Swap them.";
  return ["from", "until"].filter(isHalf).map((end) => `Due ${end} is incomplete. Give a whole date, and a whole time or none.`).join(" ");
}

export function fillFilters() {
  for (const input of form.querySelectorAll("input")) if (input.value !== view[input.name]) input.value = view[input.name];
  byId("span").value = view.span;
  const chip = (label, text) =>
    el("button", { type: "button", title: "Remove this filter", onclick: () => change(FILTERS[label]) }, `${text} ✕`);
  const chips = {
    "Chart bar": view.bar && `Due ${range(view.bar)}`,
    "Starts DAG": view.target_dag_id && `Starts ${view.target_dag_id}`,
    Throttle: view.throttle && `Throttle ${view.throttle}`,
  };
  show(byId("chips"), chips, () => Object.entries(chips).map(([label, text]) => text && chip(label, text)));
  byId("filter-note").textContent = mistakeInDates();
  byId("clear").disabled = !filtersInUse().length && !byId("filter-note").textContent;
}

async function suggestDags({ target }) {
  // Suggestions are a convenience: the filter works without them.
  const ids = await dagIds(target.value.trim()).catch(() => []);
  show(byId("dags"), ids, () => ids.map((value) => el("option", { value })));
}

form.addEventListener("input", ({ target }) => {
  view[target.name] = target.value;
  if (["date", "time"].includes(target.type)) view.bar = null;
  clearTimeout(typing);
  typing = setTimeout(() => {
    change({});
    if (target === form.dag_id) suggestDags({ target });
  }, 350);
});
form.addEventListener("keyup", fillFilters);
for (const input of document.querySelectorAll("[list=dags]")) input.addEventListener("focus", suggestDags);
byId("clear").addEventListener("click", () => {
  form.reset();
  change(NO_FILTERS);
});
byId("span").addEventListener("change", (event) => change({ span: event.target.value, offset: view.offset }));
