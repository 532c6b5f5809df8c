// Resume, reschedule and cancel, for one delay or several, confirmed in a dialog.

import { zone } from "./airflow.js";
import { post } from "./api.js";
import { byId, el, plural } from "./dom.js";
import { taskName } from "./parts.js";
import { forInput } from "./time.js";

const ACTIONS = {
  resume: { verb: "Resume", done: "Resumed", effect: "The wait ends now, and what follows it runs." },
  reschedule: { verb: "Reschedule", done: "Rescheduled", effect: "The new deadline overrides any working hours." },
  cancel: { verb: "Cancel", done: "Cancelled", effect: "What follows will not run. This cannot be undone." },
};

const dialog = byId("confirm");
const form = byId("confirm-form");
let pending, toastTimer;

function enable(id, isOn) {
  byId(id).disabled = byId(id).hidden = !isOn;
}

function showFields() {
  enable("by-amount", form.how.value !== "until");
  enable("by-time", form.how.value === "until");
}

function describe(action, delays, failures = []) {
  pending = { action, delays };
  const label = `${ACTIONS[action].verb} ${delays.length === 1 ? "delay" : plural(delays.length, "delay")}`;
  const line = (delay) => el("li", {}, `#${delay.id} ${delay.key ?? `${delay.dag_id} / ${taskName(delay)}`}`);
  byId("confirm-title").textContent = `${label}?`;
  byId("confirm-rows").replaceChildren(...delays.map(line));
  byId("go").textContent = label;
  byId("confirm-problem").hidden = !failures.length;
  byId("confirm-problem").replaceChildren(...failures.map((text) => el("p", {}, text)));
}

function ask(action, delays) {
  form.reset();
  describe(action, delays);
  byId("confirm-effect").textContent = ACTIONS[action].effect;
  byId("go").className = action === "cancel" ? "solid bad" : "solid";
  byId("until-label").textContent = `New deadline (${zone()})`;
  form.until.value = forInput(delays[0].scheduled_at);
  enable("when", action === "reschedule");
  showFields();
  dialog.showModal();
}

function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), 5000);
}

async function submit(event) {
  event.preventDefault();
  const asked = pending;
  const { action, delays } = asked;
  const { how, ...body } = Object.fromEntries(new FormData(form));
  if (how) Object.assign(body, { extend: how === "extend", timezone: zone() });
  const failed = new Map();
  byId("go").disabled = true;
  for (const delay of delays) {
    await post(`delays/${delay.id}/${action}`, body).catch((problem) => failed.set(delay, problem.message));
  }
  byId("go").disabled = false;
  if (failed.size < delays.length) toast(`${ACTIONS[action].done} ${plural(delays.length - failed.size, "delay")}.`);
  dispatchEvent(new CustomEvent("steered", { detail: delays.filter((delay) => !failed.has(delay)) }));
  if (!failed.size) return pending === asked && dialog.close();
  // Only what failed stays, so that trying again extends nothing twice. It shows even if the dialog was closed.
  if (pending !== asked || !dialog.open) ask(action, [...failed.keys()]);
  describe(action, [...failed.keys()], [...new Set(failed.values())].slice(0, 5));
}

/** Buttons for what may be done to any of `delays`. Each acts on those that allow it. */
export function buttons(delays, idPrefix, style) {
  return Object.entries(ACTIONS).map(([action, { verb }]) => {
    const able = delays.filter((delay) => delay.actions.includes(action));
    const onclick = () => ask(action, able);
    return able.length > 0 && el("button", { id: `${idPrefix}-${action}`, class: style, onclick }, verb);
  });
}

form.addEventListener("change", showFields);
form.addEventListener("submit", submit);
byId("dismiss").addEventListener("click", () => dialog.close());
