// Which delays an action on several takes: those that are ticked, or all that match.

import { buttons } from "./actions.js";
import { byId, el, number, show } from "./dom.js";

const ticked = new Set();
let rows = [];
let matching = null;
let takesAll = false;

export function checkbox(id, label, delays) {
  const onchange = ({ target }) => {
    for (const delay of delays) ticked[target.checked ? "add" : "delete"](delay.id);
    takesAll = false;
    render();
  };
  return delays.length > 0 && el("input", { id, type: "checkbox", "aria-label": label, onchange });
}

function takeAll() {
  takesAll = true;
  render();
}

function render() {
  // A list of every status also has delays that "all" does not take.
  const isMatch = (delay) => matching?.noun !== "waiting" || delay.status === "waiting";
  const chosen = rows.filter((delay) => (takesAll ? isMatch(delay) : ticked.has(delay.id)));
  // What has left the page is no longer selected, so that nothing unseen is acted on.
  ticked.clear();
  for (const delay of chosen) ticked.add(delay.id);
  for (const delay of rows) byId(`select-${delay.id}`).checked = ticked.has(delay.id);
  const isWholePage = chosen.length === rows.length;
  Object.assign(byId("select-all") ?? {}, { checked: isWholePage, indeterminate: chosen.length > 0 && !isWholePage });
  const all = takesAll ? matching : null;
  const hasMore = !all && isWholePage && matching?.count > chosen.filter(isMatch).length;
  show(byId("selection"), [chosen, matching?.count, matching?.where, takesAll], () =>
    chosen.length > 0 && [
      el("span", { class: "muted" }, all ? `All ${number(all.count)} ${all.noun} selected` : `${chosen.length} selected`),
      hasMore && matching.where && el("button", { id: "take-all", class: "link", onclick: takeAll }, `Select all ${number(matching.count)} ${matching.noun}`),
      hasMore && !matching.where && el("span", { class: "muted" }, "(set a filter to select more than a page)"),
      buttons(chosen, "selection", null, all && { where: all.where, noun: all.noun }),
    ],
  );
}

/** `all` has the number of matches, and their filter if it is narrow enough to act on. */
export function showSelection(steerable, all) {
  // A selection of all is of one filter, and never passes to another.
  if (takesAll && JSON.stringify(all?.where) !== JSON.stringify(matching.where)) clear();
  [rows, matching] = [steerable, all];
  render();
}

function clear() {
  ticked.clear();
  takesAll = false;
}

addEventListener("acted", ({ detail }) => {
  if (detail.all) clear();
  for (const id of detail.ids ?? []) ticked.delete(id);
  render();
});
