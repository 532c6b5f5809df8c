// The dialog that confirms every change, and what becomes of the change afterwards.

import { zone } from "./airflow.js";
import { SLOW, SLOW_MS } from "./api.js";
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
  const lines = await job.preview?.(entered()).catch((problem) => [problem.message]);
  if (lines && isShown(job) && job.previewing === mine) showLines(lines);
}

/**
 * Ask before a change. `job.run(fields, onProgress)` makes it, and returns the tone and the words of its outcome.
 * `job.fields` names the fieldsets to show, and `job.values` fills them. `job.preview(fields)` gives new `job.lines`.
 * All that one dialog sends has one request id, so it counts once.
 */
export function ask(job) {
  current?.moveOut?.();
  current = { fields: [], lines: [], request_id: crypto.getRandomValues(new Uint32Array(4)).join("-"), ...job };
  form.reset();
  for (const [name, value] of Object.entries(job.values ?? {})) form.elements[name].value = value;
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
  // The server accounts for an action that it cut short. Without its answer, the last progress is all that is known.
  const soFar = job.progress && problem.status === 0 && `At least ${job.progress}. `;
  return [
    el("strong", {}, job.progress ? "It was cut short" : "The outcome is unknown"),
    [`${problem.title}. ${problem.message} `, job.progress ? soFar : "The change may have been made. "],
    "Sending it again from here changes nothing twice.",
  ];
}

async function carryOut(job, fields) {
  const report = (tone, content, more) => {
    job.apart?.remove();
    if (isShown(job)) showStatus(tone, content);
    else job.apart = say(tone, el("p", { class: "muted" }, job.subject ?? job.label), content, more);
  };
  const slow = setTimeout(() => report("warning", `Still working. ${SLOW} You may close this: the outcome will be shown.`), SLOW_MS);
  const onProgress = ({ done, total, words }) => {
    clearTimeout(slow);
    if (words) return report("", words);
    job.progress = `${number(done)} of ${number(total)} done`;
    report("", [el("progress", { value: done, max: total }), ` ${job.progress}`]);
  };
  try {
    job.moveOut = null;
    report("", "Working…");
    const [tone, ...words] = await job.run({ ...fields, request_id: job.request_id }, onProgress);
    job.apart?.remove();
    if (isShown(job)) dialog.close();
    say(tone, words);
  } catch (problem) {
    const again = el("p", {}, el("button", { onclick: () => carryOut(job, fields) }, "Send again"));
    const tell = () => report("bad", failure(job, problem), problem.isUnsure && again);
    // An unknown outcome outlasts its dialog, because only this job can send the same request again.
    if (problem.isUnsure && isShown(job)) job.moveOut = () => ((job.moveOut = null), tell());
    tell();
  }
  clearTimeout(slow);
  if (job === current) byId("go").disabled = false;
  dispatchEvent(new Event("steered"));
}

dialog.addEventListener("close", () => dialog.open || current.moveOut?.());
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
