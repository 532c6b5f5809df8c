// Resume, reschedule, cancel and signal: on one delay, on a selection, or on all that match.
// Each is sent for just what its dialog showed: the ids, their deadlines, or the matches that were armed by then.

import { downstreamOf, post, withData } from "./api.js";
import { ask } from "./dialog.js";
import { el, number, plural } from "./dom.js";
import { CAUSES, outcome, outcomeOfRetry } from "./outcomes.js";
import { line, sentence } from "./parts.js";
import { forInput, isPast, stamp } from "./time.js";

const ACTIONS = {
  signal: { verb: "Signal", effect: "The signal goes to this delay alone.", fields: ["with-data", "why"], describe: afterSignal },
  resume: {
    verb: "Resume",
    effect: "The wait ends now, as it would at its deadline, and in spite of any hold or throttle.",
    fields: ["why"],
    describe: afterResume,
  },
  reschedule: {
    verb: "Reschedule",
    effect: "An extension stays within the delay's working hours. Any other deadline overrides them.",
    fields: ["when", "may-extend", "why"],
    describe: afterReschedule,
  },
  cancel: {
    verb: "Cancel",
    effect: "What follows will not run. This cannot be undone.",
    fields: ["why"],
    describe: async (delays) => delays.map((delay) => line(delay)),
  },
};
const RETRY = { ...ACTIONS.resume, verb: "Try again", effect: "Its run is started now. Mend the cause first, or it fails again." };
// The server remembers a cancel whose filter has no other fields.
const REMEMBERED = ["key", "key_prefix", "dag_id", "client_id", "status", "timezone"];

const say = (text) => text && el("p", {}, sentence(text));
const warn = (text) => text && el("p", { class: "caution" }, sentence(text));
const ifPaused = ({ paused_dag_id }) => warn(paused_dag_id && `\`${paused_dag_id}\` is paused, so nothing starts until it is unpaused.`);
const idsOf = (delays) => delays.map(({ id }) => id);
const asShown = (delays) => ({ ids: idsOf(delays), if_due_at: delays.map(({ scheduled_at }) => scheduled_at) });

async function afterSignal([delay]) {
  const left = delay.signals_needed - delay.signals_received - 1;
  const ends = `The wait ends ${delay.hold_id ? `with hold #${delay.hold_id}` : "now"}, and \`${delay.on_signal}\` runs.`;
  return [line(delay, say(left ? `It goes on waiting, for ${plural(left, "more signal")}.` : ends), ifPaused(delay))];
}

async function tasksAfter(delay, known) {
  const named = delay.signalled_at ? delay.on_signal : delay.next_module;
  const following = named ? [named] : await (known[`${delay.dag_id}/${delay.task_id}`] ??= downstreamOf(delay));
  return following.filter((task) => named || task !== delay.on_signal).map((task) => `\`${task}\``).join(", ");
}

function afterResume(delays) {
  const known = {};
  const describe = async (delay) => {
    const work = delay.target_dag_id ? `starts a run of \`${delay.target_dag_id}\`` : `runs ${(await tasksAfter(delay, known)) || "the tasks after it"}`;
    const timesOut = delay.on_signal && !delay.signalled_at && delay.next_module !== delay.on_signal;
    return line(
      delay,
      delay.status === "error" && el("p", {}, delay.error_message),
      say(`This ${work}.`),
      warn(timesOut && `That is the time-out branch: \`${delay.on_signal}\` is skipped. To answer, choose Signal.`),
      warn(delay.hold_id && `This overrides hold #${delay.hold_id}.`),
      warn(delay.throttled && `This jumps the queue of the throttle \`${delay.throttle}\`, and counts in it.`),
      ifPaused(delay),
    );
  };
  return Promise.all(delays.map(describe));
}

/** The server works the new deadlines out, because it alone knows the working hours. */
async function afterReschedule(delays, fields) {
  const answer = await post("delays/reschedule", { ...fields, ...asShown(delays), dry_run: true }).catch((problem) => problem);
  return delays.map((delay) => {
    const [next, cause] = [answer.new_deadlines?.[delay.id], answer.missed_ids?.[delay.id]];
    const isShort = cause === "out_of_range" && isPast(delay.scheduled_at);
    const why = isShort ? "It would still be due in the past. Extend by more, or choose From now." : `It ${CAUSES[cause]}.`;
    return line(delay, el("p", {}, `Due ${stamp(delay.scheduled_at)} `, next && ["→ ", el("b", {}, stamp(next))]), !next && warn(answer.message ?? why));
  });
}

async function send(action, body, onProgress) {
  const answer = await post(`delays/${action}`, withData(body), onProgress);
  dispatchEvent(new CustomEvent("acted", { detail: body }));
  return answer;
}

const formOf = (action, delays) => (action === "resume" && delays.every(({ status }) => status === "error") ? RETRY : ACTIONS[action]);

function dialogFor(action, delays, what, rest) {
  const { verb, effect, fields, describe } = formOf(action, delays);
  return {
    label: verb === RETRY.verb ? `Try ${what} again` : `${verb} ${what}`,
    effect,
    fields,
    isFinal: action === "cancel",
    values: { until: forInput(delays[0].scheduled_at) },
    lines: [...delays.map((delay) => line(delay)), ...rest],
    preview: async (entered) => [...(await describe(delays, entered)), ...rest],
  };
}

function confirmChosen(action, delays, passedOver) {
  const isOne = delays.length === 1;
  const rest = passedOver ? [`This does not apply to ${number(passedOver)} more that you selected.`] : [];
  const job = dialogFor(action, delays, isOne ? "delay" : plural(delays.length, "delay"), rest);
  const target = action === "reschedule" ? asShown(delays) : { ids: idsOf(delays) };
  ask({
    ...job,
    subject: job.label + (isOne ? ` #${delays[0].id}` : ""),
    run: async (fields, onProgress) => {
      const answer = await send(action, { ...target, ...fields }, onProgress);
      const isRetry = isOne && answer.count && formOf(action, delays) === RETRY;
      return isRetry ? outcomeOfRetry(answer.delays[0], onProgress) : outcome(action, answer);
    },
  });
}

/** `delays` are only the first of the matches. */
function confirmAll(action, delays, { where, count: total, held, noun, counted_at }) {
  const named = delays.slice(0, 3);
  const rest = [
    total > named.length && `… and ${number(total - named.length)} more. Delays armed after ${stamp(counted_at)} are not among them.`,
    action === "resume" && warn(held > 0 && `This overrides the holds on ${plural(held, "delay")}.`),
  ];
  const job = dialogFor(action, named, `all ${number(total)} ${noun}`, rest.filter(Boolean));
  const mayReachLater = action === "cancel" && where.status === "waiting" && Object.keys(where).every((name) => REMEMBERED.includes(name));
  ask({
    ...job,
    fields: [...job.fields, mayReachLater && "or-later"],
    run: async ({ later, ...fields }, onProgress) => {
      const body = { ...where, all: true, ...(!later && { armed_before: counted_at }), ...fields };
      return outcome(action, await send(action, body, onProgress), total);
    },
  });
}

/** Buttons for what may be done to any of `delays`. With `matching()`, an action takes all that match. */
export function buttons(delays, idPrefix, style, matching) {
  return Object.keys(ACTIONS).map((action) => {
    const able = delays.filter((delay) => delay.actions.includes(action));
    if (!able.length || (action === "signal" && (matching || delays.length > 1))) return null;
    const onclick = () => (matching ? confirmAll(action, able, matching()) : confirmChosen(action, able, delays.length - able.length));
    return el("button", { id: `${idPrefix}-${action}`, class: style, onclick }, formOf(action, able).verb);
  });
}
