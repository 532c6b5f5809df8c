// What came of an action, as a tone and words.

import { get } from "./api.js";
import { el, number, plural } from "./dom.js";
import { paragraph } from "./parts.js";
import { stamp } from "./time.js";

const DONE = { resume: "resumed", reschedule: "rescheduled", cancel: "cancelled", signal: "signalled" };
const TOO_LATE = {
  executed: "had already fired",
  cancelled: "had already been cancelled",
  error: "had already failed",
  signalled: "had already been answered",
  timed_out: "had already passed its deadline",
  resumed: "had already been resumed",
};
const CAUSES = {
  ...TOO_LATE,
  starting: "had begun to start",
  changed: "had changed since the preview",
  held: "had been put on hold since the preview",
  left_filter: "had left the filter",
  signal_used: "will go on waiting, because another wait of the same run takes the signal",
  out_of_range: "would still be due in the past, or else in over 100 years",
  takes_no_signal: "waited for no signal",
  forbidden: "may not be steered by you",
  not_found: "could not be found",
};
const MOST_NAMED = 10;
const LOOKS = 15;
const LOOK_MS = 500;

// A cancel still takes a delay that has fired, until its work starts.
const inWords = (action, cause) => (action === "cancel" && cause === "executed" ? "had already run" : (CAUSES[cause] ?? cause));

/** A sentence for each cause by which an action, or its dry run, missed delays. */
export function missedLines(action, { missed, missed_ids }) {
  return Object.entries(missed).map(([cause, count]) => {
    const ids = Object.keys(missed_ids).filter((id) => missed_ids[id] === cause).slice(0, MOST_NAMED);
    const more = count > ids.length ? ` and ${number(count - ids.length)} more` : "";
    const which = ids.length ? ids.map((id) => `#${id}`).join(", ") + more : plural(count, "delay");
    return `${which} ${inWords(action, cause)}.`;
  });
}

function headline(action, { count, missed, remembered }) {
  const causes = Object.keys(missed);
  if (!count && !causes.length && remembered) return `Nothing waits for this ${action} yet`;
  if (!count && causes.length && causes.every((cause) => cause in TOO_LATE)) return "It came too late";
  const left = Object.values(missed).reduce((sum, each) => sum + each, 0);
  return `${number(count)} ${DONE[action]}${left ? `, ${number(left)} not` : ""}`;
}

export function outcome(action, answer) {
  const missed = missedLines(action, answer);
  const stuck = ["resume", "signal"].includes(action) ? answer.delays.filter((delay) => delay.paused_dag_id || delay.held) : [];
  const [only] = answer.count === 1 ? answer.delays : [];
  return [
    missed.length || stuck.length || !answer.count ? "warning" : "good",
    el("strong", {}, headline(action, answer)),
    missed.map(paragraph),
    action === "reschedule" && only && el("p", {}, `#${only.id} is due ${stamp(only.scheduled_at)}.`),
    action === "signal" && only && paragraph(answer.effects[only.id]),
    [...new Set(stuck.map((delay) => delay.what_next))].slice(0, 3).map(paragraph),
    answer.remembered && el("p", {}, "It also reaches the delays that runs under way arm later."),
  ];
}

/** Follow the failed runs that a resume tries again, until the keeper has started each or has failed again. */
export async function outcomeOfRetries(answer, retried, onProgress) {
  onProgress({ words: `Waiting for ${plural(retried.length, "run")} to start…` });
  const ids = retried.map(({ id }) => id);
  const isUndecided = (delay) => delay.status === "waiting" && !delay.paused_dag_id;
  let delays = retried;
  for (let look = 0; look < LOOKS && delays.some(isUndecided); look++) {
    await new Promise((resolve) => setTimeout(resolve, LOOK_MS));
    delays = (await get("delays", { ids, limit: ids.length }).catch(() => ({ delays }))).delays;
  }
  const [started, failed] = ["executed", "error"].map((status) => delays.filter((delay) => delay.status === status));
  const others = delays.filter((delay) => !["executed", "error"].includes(delay.status));
  // An answer lists only its first 500 delays, and a selection can hold pauses too.
  const unfollowed = answer.count - retried.length;
  const parts = [
    started.length > 0 && `${plural(started.length, "run")} started`,
    failed.length > 0 && `${number(failed.length)} failed again`,
    others.length > 0 && `${number(others.length)} not started yet`,
  ];
  const missed = missedLines("resume", answer);
  return [
    failed.length ? "bad" : others.length || missed.length || unfollowed ? "warning" : "good",
    el("strong", {}, parts.filter(Boolean).join(", ")),
    failed.slice(0, 3).map((delay) => el("p", {}, `#${delay.id}: ${delay.error_message}`)),
    others.slice(0, 3).map((delay) => paragraph(`#${delay.id}: ${delay.what_next}`)),
    unfollowed > 0 && el("p", {}, `${number(unfollowed)} more resumed. The list shows what becomes of them.`),
    missed.map(paragraph),
  ];
}
