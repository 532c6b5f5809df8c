// The dialog that confirms every change, and what becomes of the change afterwards.

import { zone } from "./airflow.js";
import { SLOW, SLOW_MS } from "./api.js";
import { byId, el, number } from "./dom.js";
import { openModal, say } from "./messages.js";
import { notice, sentence } from "./parts.js";

const TYPING_MS = 250;
const dialog = byId("confirm");
const form = byId("confirm-form");
const kinds = {};
let current, typing;

const isShown = (job) => job === current && dialog.open;

/**
 * Declare a kind of dialog. `build(subject)` returns its job:
 *
 * - `label`, `effect` and `isFinal` word it. `fields` names the fieldsets to show, and `values` fills them.
 * - `preview(fields)` asks the server what would happen. It returns the `lines` to show, and may return a better
 *   `label`, more `fields`, and `isPointless` if nothing would change. Until it has, nothing can be confirmed.
 * - `unpreviewed` names the inputs that leave the preview as it is.
 * - `run(fields, shown, onProgress)` makes the change, where `shown` is what `preview` returned. It returns the tone and
 *   the words of the outcome.
 */
export function define(kind, build) {
  kinds[kind] = build;
}

/** Open a dialog. `subject` is plain JSON, so that `reopen` can bring the dialog back after a login. */
export function ask(kind, subject = {}, earlier = {}) {
  current?.moveOut?.();
  // All that one dialog sends has one request id, so it counts once.
  const request_id = earlier.request_id ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  current = { fields: [], unpreviewed: [], ...kinds[kind](subject), kind, subject, request_id };
  form.reset();
  for (const [name, value] of Object.entries({ ...current.values, ...earlier.typed })) {
    const input = form.elements[name];
    if (input.type === "checkbox") input.checked = true;
    else input.value = value;
  }
  byId("confirm-effect").textContent = current.effect;
  byId("until-label").textContent = `Time (${zone()})`;
  byId("go").className = current.isFinal ? "solid bad" : "solid";
  showStatus();
  showPreview(current, null);
  openModal(dialog);
  // So that a second Enter, or a held one, changes nothing.
  byId("dismiss").focus();
  preview(current);
}

/** Describe the open dialog, if there is one, for `reopen`. */
export function openDialog() {
  if (!dialog.open) return null;
  const { kind, subject, request_id, wasUnsure } = current;
  return { kind, subject, request_id, wasUnsure, typed: Object.fromEntries(new FormData(form)) };
}

export function reopen({ kind, subject, wasUnsure, ...earlier }) {
  ask(kind, subject, earlier);
  const title = wasUnsure ? "The outcome is unknown" : "This has not been sent";
  showStatus("warning", [el("strong", {}, title), "Your login had expired. Check it, and confirm it again."]);
}

function showFields() {
  const unused = form.how.value === "until" ? "by-amount" : "by-time";
  const wanted = [...current.fields, ...(current.shown?.fields ?? []), "by-amount", "by-time"];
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

function showButton() {
  const { shown, isOutdated, isRunning } = current;
  const label = shown?.label ?? current.label;
  byId("confirm-title").textContent = `${label}?`;
  byId("go").textContent = label;
  // With the box for later delays ticked, an action has a point although nothing waits.
  byId("go").disabled = !shown || isOutdated || isRunning || (shown.isPointless && !entered().later);
  byId("confirm-rows").ariaBusy = Boolean(isOutdated);
}

function showPreview(job, shown) {
  Object.assign(job, { shown, isOutdated: false });
  showLines(shown?.lines.filter(Boolean) ?? []);
  showFields();
  showButton();
}

function showMistake(job, problem) {
  const lookAgain = (problem.isUnsure || problem.status === 401) && el("p", {}, el("button", { type: "button", onclick: () => preview(job) }, "Look again"));
  job.showsMistake = true;
  showStatus("bad", [notice(problem), lookAgain]);
}

function clearMistake(job) {
  if (job.showsMistake) showStatus();
  job.showsMistake = false;
}

const blankInput = () => [...form.querySelectorAll("input:required:enabled")].find((input) => !input.value.trim());

/** Ask for the preview of what is entered. One runs at a time, since one of a million delays takes a while. */
async function preview(job) {
  const mine = (job.latestPreview = {});
  const isWanted = () => isShown(job) && job.latestPreview === mine;
  await job.previewing;
  if (!isWanted()) return;
  const blank = blankInput();
  if (blank) return showPreview(job, { lines: [`Fill in “${blank.labels[0].innerText.trim()}” to see what will happen.`], isPointless: true });
  if (!job.shown) showLines(["Working out what will happen…"]);
  job.previewing = job.preview(entered()).catch((problem) => problem);
  const result = await job.previewing;
  if (!isWanted()) return;
  const hasFailed = result instanceof Error;
  showPreview(job, hasFailed ? null : result);
  if (hasFailed) showMistake(job, result);
  else clearMistake(job);
}

function failure(job, problem) {
  if (problem.status === 401) return [notice(problem), el("p", {}, "This has not been sent.")];
  if (!problem.isUnsure) return notice(problem);
  // The server accounts for an action that it cut short. Without its answer, the last progress is all that is known.
  const soFar = job.progress && problem.status === 0 && `At least ${job.progress}. `;
  return [
    el("strong", {}, job.progress ? "It was cut short" : "The outcome is unknown"),
    [`${problem.title}. `, sentence(problem.message), " ", job.progress ? soFar : "The change may have been made. "],
    "Sending it again from here changes nothing twice.",
  ];
}

async function carryOut(job, fields, shown) {
  const report = (tone, content, more) => {
    job.apart?.remove();
    if (isShown(job)) showStatus(tone, content);
    else job.apart = say(tone, el("p", { class: "muted" }, job.name ?? job.label), content, more);
  };
  const slow = setTimeout(() => report("warning", `Still working. ${SLOW} You may close this: the outcome will be shown.`), SLOW_MS);
  const onProgress = ({ done, total, words }) => {
    clearTimeout(slow);
    if (words) return report("", words);
    job.progress = `${number(done)} of ${number(total)} done`;
    report("", [el("progress", { value: done, max: total }), ` ${job.progress}`]);
  };
  Object.assign(job, { isRunning: true, moveOut: null, showsMistake: false, showsRefusal: false });
  showButton();
  try {
    report("", "Working…");
    const [tone, ...words] = await job.run({ ...fields, request_id: job.request_id }, shown, onProgress);
    job.apart?.remove();
    if (isShown(job)) dialog.close();
    say(tone, words);
  } catch (problem) {
    const again = el("p", {}, el("button", { onclick: () => carryOut(job, fields, shown) }, "Send again"));
    const tell = () => report("bad", failure(job, problem), problem.isUnsure && again);
    job.wasUnsure ||= problem.isUnsure;
    job.showsRefusal = !problem.isUnsure;
    // An unknown outcome outlasts its dialog, because only this job can send the same request again.
    if (problem.isUnsure && isShown(job)) job.moveOut = () => ((job.moveOut = null), tell());
    tell();
    if (problem.status === 409) renewPreview(job, 0);
  }
  clearTimeout(slow);
  job.isRunning = false;
  showButton();
  dispatchEvent(new Event("steered"));
}

function renewPreview(job, afterMs) {
  Object.assign(job, { isOutdated: true, latestPreview: null });
  if (job !== current) return;
  clearTimeout(typing);
  typing = setTimeout(() => preview(job), afterMs);
}

dialog.addEventListener("close", () => dialog.open || current.moveOut?.());
form.addEventListener("input", ({ target }) => {
  if (current.showsRefusal) showStatus();
  current.showsRefusal = false;
  // Typing a reason must not quietly swap the delays that the reader has just checked.
  const keepsPreview = current.shown && ["reason", "later", ...current.unpreviewed].includes(target.name);
  if (!keepsPreview) renewPreview(current, TYPING_MS);
  showFields();
  showButton();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  carryOut(current, entered(), current.shown);
});
byId("dismiss").addEventListener("click", () => dialog.close());
