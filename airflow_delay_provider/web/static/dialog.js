// The dialog that confirms every change, and what becomes of the change afterwards.

import { zone } from "./airflow.js";
import { byId, el, number } from "./dom.js";
import { openModal, say } from "./messages.js";
import { notice } from "./parts.js";

const dialog = byId("confirm");
const form = byId("confirm-form");
let current, typing;

const isShown = (job) => job === current && dialog.open;

function showFields() {
  const unused = form.how.value === "until" ? "by-amount" : "by-time";
  const wanted = [...current.fields, "by-amount", "by-time"];
  for (const set of form.querySelectorAll("fieldset")) set.disabled = set.hidden = set.id === unused || !wanted.includes(set.id);
}

function entered() {
  const { how, ...fields } = Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  return { ...fields, ...(how && { timezone: zone() }), ...(how === "extend" && { extend: true }) };
}

function showStatus(tone, content) {
  byId("confirm-status").className = content ? `notice ${tone}` : "";
  byId("confirm-status").replaceChildren(...(content ? [el("div", {}, content)] : []));
}

function showLines(lines) {
  byId("confirm-rows").hidden = !lines.length;
  byId("confirm-rows").replaceChildren(...lines.map((line) => el("li", {}, line)));
}

async function preview() {
  const job = current;
  const mine = (job.previewing = {});
  const lines = await job.preview?.(entered());
  if (lines && isShown(job) && job.previewing === mine) showLines(lines);
}

/**
 * Ask before a change. `job.run(fields, onProgress)` makes it, and returns the tone and the words of its outcome.
 * `job.fields` names the fieldsets to show, and `job.values` fills them.
 */
export function ask(job) {
  current = { fields: [], lines: [], ...job };
  form.reset();
  for (const [name, value] of Object.entries(job.values ?? {})) form[name].value = value;
  byId("confirm-title").textContent = `${job.label}?`;
  byId("confirm-effect").textContent = job.effect;
  byId("until-label").textContent = `Time (${zone()})`;
  Object.assign(byId("go"), { textContent: job.label, className: job.isFinal ? "solid bad" : "solid", disabled: false });
  showLines(current.lines);
  showStatus();
  showFields();
  openModal(dialog);
  // So that a second Enter, or a held one, changes nothing.
  byId("dismiss").focus();
  preview();
}

function failure(job, problem) {
  if (!problem.isUnsure) return notice(problem);
  return [
    el("strong", {}, "The outcome is unknown"),
    `${problem.title}. ${problem.message} The change may have been made. `,
    job.onRepeat ?? "Trying again is safe.",
  ];
}

async function carryOut(job, fields) {
  let apart;
  const report = (tone, content, more) => {
    apart?.remove();
    if (isShown(job)) showStatus(tone, content);
    else apart = say(tone, el("p", { class: "muted" }, job.subject ?? job.label), content, more);
  };
  const onProgress = ({ done, total }) =>
    report("", [el("progress", { value: done, max: total }), ` ${number(done)} of ${number(total)} done`]);
  try {
    report("", "Working…");
    const [tone, ...words] = await job.run(fields, onProgress);
    apart?.remove();
    if (isShown(job)) dialog.close();
    say(tone, words);
  } catch (problem) {
    const onclick = () => {
      apart.remove();
      carryOut(job, fields);
    };
    report("bad", failure(job, problem), problem.isUnsure && el("p", {}, el("button", { onclick }, "Try again")));
  }
  if (job === current) byId("go").disabled = false;
  dispatchEvent(new Event("steered"));
}

form.addEventListener("input", () => {
  showFields();
  clearTimeout(typing);
  typing = setTimeout(preview, 250);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  byId("go").disabled = true;
  carryOut(current, entered());
});
byId("dismiss").addEventListener("click", () => dialog.close());
