// Resume, reschedule, cancel and signal: on one delay, on a selection, on all that match, or on a key.
// A dialog shows the server's dry run of its request. It then sends that dry run's preview, and so changes no more.

import { get, post, withData } from "./api.js";
import { ask, define } from "./dialog.js";
import { byId, el, number, plural } from "./dom.js";
import { missedLines, outcome, outcomeOfRetries } from "./outcomes.js";
import { caution, ifPaused, line, paragraph } from "./parts.js";
import { forInput, stamp } from "./time.js";
import { namesInView, reader } from "./view.js";

const ACTIONS = {
  signal: { verb: "Signal", effect: "The signal goes to this delay alone.", fields: ["with-data", "why"], describe: afterSignal },
  resume: {
    verb: "Resume",
    effect: "The wait ends now, as it would at its deadline, and in spite of any hold, window or throttle.",
    fields: ["why"],
    describe: afterResume,
  },
  reschedule: {
    verb: "Reschedule",
    effect: "An extension stays within the delay's working hours. Any other deadline overrides them.",
    fields: ["when", "may-extend", "why"],
    describe: (delay, { new_deadlines }) => el("p", {}, `Due ${stamp(delay.scheduled_at)} → `, el("b", {}, stamp(new_deadlines[delay.id]))),
  },
  cancel: {
    verb: "Cancel",
    effect: "What follows will not run. This cannot be undone.",
    fields: ["why"],
    describe: (delay) => el("p", {}, delay.executed_at ? "It has fired, but its work has not started." : `Due ${stamp(delay.scheduled_at)}`),
  },
};
const RETRY = { ...ACTIONS.resume, verb: "Try again", effect: "Each run is started now. Mend the cause first, or it fails again." };
// How many delays a dialog names, of a selection or a key, and of all that match.
const NAMED_OF_CHOSEN = 50;
const NAMED_OF_MATCHES = 3;

function afterSignal(delay, { effects }) {
  return [paragraph(effects[delay.id]), caution(delay.hold_id && `Hold #${delay.hold_id} keeps it until ${stamp(delay.held_until)}.`), ifPaused(delay)];
}

function afterResume(delay, { effects }) {
  const timesOut = delay.on_signal && !delay.signalled_at && delay.next_module !== delay.on_signal;
  return [
    delay.status === "error" && el("p", {}, delay.error_message),
    paragraph(effects[delay.id]),
    caution(timesOut && `That is the time-out branch: \`${delay.on_signal}\` is skipped. To answer, choose Signal.`),
    caution(delay.hold_id && `This overrides hold #${delay.hold_id}.`),
    caution(delay.throttled && `This jumps the queue of the throttle \`${delay.throttle}\`, and counts in it.`),
    ifPaused(delay),
  ];
}

const request = (action, body, onProgress) => post(`delays/${action}`, withData({ ...body, ...(action === "signal" && { by: reader.name }) }), onProgress);

/** Make the dry run, and return it as a dialog's preview. A signal's data has no bearing on it, and may be half typed. */
async function dryRun(action, { data, later, ...body }, mostNamed) {
  const answer = await request(action, { ...body, dry_run: true });
  const named = answer.delays.slice(0, mostNamed);
  const lines = [
    ...missedLines(action, answer).map((text) => caution(`Left out: ${text}`)),
    ...named.map((delay) => line(delay, ACTIONS[action].describe(delay, answer))),
    answer.count > named.length && `… and ${number(answer.count - named.length)} more.`,
  ];
  return { answer, lines, isPointless: !answer.count, fields: answer.can_be_remembered ? ["or-later"] : [] };
}

/** Send the request for what was shown. With `later`, the reader has chosen not to hold it to that. */
async function send(action, { later, ...body }, shown, onProgress) {
  const answer = await request(action, { ...body, preview: later ? undefined : shown.answer.preview }, onProgress);
  dispatchEvent(new CustomEvent("acted", { detail: body }));
  const failedBefore = new Set(shown.answer.delays.filter(({ status }) => status === "error").map(({ id }) => id));
  const retried = action === "resume" ? answer.delays.filter(({ id }) => failedBefore.has(id)) : [];
  return retried.length ? outcomeOfRetries(answer, retried, onProgress) : outcome(action, answer);
}

/** What the dialogs of all actions share. `target` says which delays the request is for. */
function jobFor(action, isRetry, target) {
  const { verb, effect, fields } = isRetry ? RETRY : ACTIONS[action];
  return {
    labelFor: (what) => (isRetry ? `Try ${what} again` : `${verb} ${what}`),
    effect,
    fields,
    isFinal: action === "cancel",
    unpreviewed: ["data"],
    run: (entered, shown, onProgress) => send(action, { ...target, ...entered }, shown, onProgress),
  };
}

define("chosen", ({ action, isRetry, ids, firstDeadline }) => {
  const job = jobFor(action, isRetry, { ids });
  const labelFor = (count) => job.labelFor(ids.length === 1 ? "delay" : plural(count, "delay"));
  return {
    ...job,
    label: labelFor(ids.length),
    name: labelFor(ids.length) + (ids.length === 1 ? ` #${ids[0]}` : ""),
    values: { until: forInput(firstDeadline) },
    preview: async (entered) => {
      const shown = await dryRun(action, { ids, ...entered }, NAMED_OF_CHOSEN);
      return { ...shown, label: labelFor(shown.answer.count) };
    },
  };
});

define("matching", ({ action, isRetry, where, noun, firstDeadline }) => {
  const target = { ...where, all: true };
  const job = jobFor(action, isRetry, target);
  return {
    ...job,
    label: job.labelFor(`all ${noun}`),
    values: { until: forInput(firstDeadline) },
    preview: async (entered) => {
      const shown = await dryRun(action, { ...target, ...entered }, NAMED_OF_MATCHES);
      // Counted after the dry run, so that it includes every hold that the resume may override.
      const counts = action === "resume" && (await get("counts", where));
      const lines = [caution(counts.held > 0 && `This overrides the holds on ${plural(counts.held, "delay")}.`), ...shown.lines];
      return { ...shown, lines, label: job.labelFor(`all ${number(shown.answer.count)} ${noun}`) };
    },
  };
});

/** Nothing would change, so show what has become of the key's latest delay. */
async function nothingWaits(action, { key, dag_id, client_id }) {
  const { delays } = await get("delays", { key, dag_id, client_id, order_by: "-id", limit: 1 });
  return [`Nothing waits for a ${action} on this key now.`, ...delays.map((delay) => ["The latest was ", line(delay, paragraph(delay.what_next))])];
}

define("key", ({ action }) => ({
  ...jobFor(action, false, {}),
  label: `Send ${action}`,
  effect: `The ${action} reaches the delays that are listed below.`,
  fields: ["of-key", "of-client", "of-dag", ...ACTIONS[action].fields],
  values: namesInView(),
  preview: async (entered) => {
    const shown = await dryRun(action, entered, NAMED_OF_CHOSEN);
    return shown.lines.some(Boolean) ? shown : { ...shown, lines: await nothingWaits(action, entered) };
  },
}));

/** Buttons for what may be done to any of `delays`. With `matching`, an action takes all that match. */
export function buttons(delays, idPrefix, style, matching) {
  return Object.keys(ACTIONS).map((action) => {
    const able = delays.filter((delay) => delay.actions.includes(action));
    if (!able.length || (action === "signal" && (matching || delays.length > 1))) return null;
    const isRetry = action === "resume" && able.every(({ status }) => status === "error");
    const subject = { action, isRetry, firstDeadline: able[0].scheduled_at };
    const onclick = () => (matching ? ask("matching", { ...subject, ...matching }) : ask("chosen", { ...subject, ids: delays.map(({ id }) => id) }));
    return el("button", { id: `${idPrefix}-${action}`, class: style, onclick }, (isRetry ? RETRY : ACTIONS[action]).verb);
  });
}

byId("signal-key").addEventListener("click", () => ask("key", { action: "signal" }));
byId("cancel-key").addEventListener("click", () => ask("key", { action: "cancel" }));
