// Resume, reschedule, cancel and signal: on one delay, on a selection, or on all that match.

import { parse, post, Problem } from "./api.js";
import { ask } from "./dialog.js";
import { el, number, plural } from "./dom.js";
import { clientOf, origin } from "./parts.js";
import { forInput, stamp } from "./time.js";

const ACTIONS = {
  resume: { verb: "Resume", done: "resumed", effect: "The wait ends now, and what follows it runs." },
  reschedule: {
    verb: "Reschedule",
    done: "rescheduled",
    effect: "An extension stays within the delay's working hours. Any other deadline overrides them.",
  },
  cancel: { verb: "Cancel", done: "cancelled", effect: "What follows will not run. This cannot be undone." },
};
const CAUSES = {
  executed: "had already run",
  cancelled: "had already been cancelled",
  error: "had already failed",
  starting: "had begun to start",
  signalled: "had already got a signal",
  resumed: "had already been resumed",
  out_of_range: "would be due in the past, or in over 100 years",
  forbidden: "may not be steered by you",
  not_found: "could not be found",
};
const MOST_NAMED = 10;

/** The ids of the extensions whose outcome is unknown. The same extension, asked for again, gets the same id. */
const unanswered = new Map();

function outcome(answer, done) {
  const missed = Object.entries(answer.missed);
  const counts = missed.map(([cause, count]) => `${number(count)} ${CAUSES[cause] ?? cause}`);
  const named = missed.map(([cause, count]) => {
    const ids = Object.keys(answer.missed_ids).filter((id) => answer.missed_ids[id] === cause).slice(0, MOST_NAMED);
    const more = count > ids.length ? ` and ${number(count - ids.length)} more` : "";
    return ids.length > 0 && el("p", {}, `${ids.map((id) => `#${id}`).join(", ")}${more} ${CAUSES[cause] ?? cause}.`);
  });
  const [only] = answer.count === 1 ? answer.delays : [];
  return [
    missed.length || !(answer.count || answer.remembered) ? "warning" : "good",
    el("strong", {}, [`${number(answer.count)} ${done}`, ...counts].join(", ")),
    named,
    done === "rescheduled" && only && el("p", {}, `#${only.id} is due ${stamp(only.scheduled_at)}.`),
    answer.remembered && el("p", {}, "It is remembered for the runs that were triggered before it."),
  ];
}

async function send(action, target, fields, onProgress) {
  const body = { ...target, ...fields };
  const sameness = JSON.stringify({ ...body, reason: null });
  if (action === "reschedule") {
    body.request_id = unanswered.get(sameness) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
    unanswered.set(sameness, body.request_id);
  }
  const answer = await post(`delays/${action}`, body, onProgress);
  unanswered.delete(sameness);
  dispatchEvent(new CustomEvent("acted", { detail: target }));
  return outcome(answer, ACTIONS[action].done);
}

const line = (delay, more) => [el("b", {}, `#${delay.id}`), " ", delay.key, el("small", {}, origin(delay)), more];

/** The server works the new deadlines out, because it alone knows the working hours. */
async function withDeadlines(delays, fields) {
  const answer = await post("delays/reschedule", { ...fields, ids: delays.map(({ id }) => id), dry_run: true }).catch((p) => p);
  return delays.map((shown) => {
    const delay = answer.delays?.find(({ id }) => id === shown.id) ?? shown;
    const next = answer.new_deadlines?.[delay.id];
    const result = next ? ["→ ", el("b", {}, stamp(next))] : (answer.message ?? `It ${CAUSES[answer.missed_ids[delay.id]]}.`);
    return line(delay, el("p", {}, `Due ${stamp(delay.scheduled_at)} `, result));
  });
}

/** With `matching`, the action takes its filter, and `delays` are only the first of its matches. */
function confirm(action, delays, matching) {
  const { verb, effect } = ACTIONS[action];
  const what = matching ? `all ${number(matching.count)} matching` : delays.length === 1 ? "delay" : plural(delays.length, "delay");
  const target = matching ? { ...matching.where, all: true } : { ids: delays.map(({ id }) => id) };
  const named = matching ? delays.slice(0, 3) : delays;
  const rest = matching ? [`… and every other delay that matches when you confirm, about ${number(matching.count - named.length)}.`] : [];
  const moves = action === "reschedule";
  ask({
    label: `${verb} ${what}`,
    subject: `${verb} ${what}${what === "delay" ? ` #${delays[0].id}` : ""}`,
    effect,
    isFinal: action === "cancel",
    lines: [...named.map((delay) => line(delay)), ...rest],
    fields: moves ? ["when", "may-extend", "why"] : ["why"],
    values: { until: forInput(delays[0].scheduled_at) },
    preview: moves ? async (fields) => [...(await withDeadlines(named, fields)), ...rest] : null,
    onRepeat: moves ? "Trying again is safe: it moves no deadline twice." : null,
    run: (fields, onProgress) => send(action, target, fields, onProgress),
  });
}

function readData(text) {
  try {
    return parse(text);
  } catch {
    throw new Problem(422, { detail: 'Data is not JSON. Write it as {"approved": true}.' });
  }
}

function confirmSignal(delay) {
  const { key, dag_id } = delay;
  ask({
    label: "Send signal",
    subject: `Send a signal to ${key}`,
    effect: `The wait ends ${delay.held ? "with its hold" : "now"}, and the task ${delay.on_signal} runs. The signal reaches each run of ${dag_id} that waits on this key for client ${clientOf(delay)}.`,
    lines: [line(delay)],
    fields: ["with-data", "why"],
    onRepeat: "Look at the delay's history first, because a second signal would answer the run's next wait.",
    run: async ({ data, ...fields }) => {
      const body = { ...fields, key, dag_id, client_id: clientOf(delay), data: data && readData(data) };
      return outcome(await post("delays/signal", body), "signalled");
    },
  });
}

/** Buttons for what may be done to any of `delays`. The outcome names those that did not allow it. */
export function buttons(delays, idPrefix, style, matching) {
  const button = (action, text, onclick) => el("button", { id: `${idPrefix}-${action}`, class: style, onclick }, text);
  const takesSignal = !matching && delays.length === 1 && delays[0].actions.includes("signal");
  return [
    takesSignal && button("signal", "Signal", () => confirmSignal(delays[0])),
    Object.entries(ACTIONS).map(([action, { verb }]) => {
      const isPossible = delays.some((delay) => delay.actions.includes(action));
      return isPossible && button(action, verb, () => confirm(action, delays, matching));
    }),
  ];
}
