// What came of an action, as a tone and words.

import { get } from "./api.js";
import { el, number } from "./dom.js";
import { sentence } from "./parts.js";
import { stamp } from "./time.js";

const DONE = { resume: "resumed", reschedule: "rescheduled", cancel: "cancelled", signal: "signalled" };
const TOO_LATE = {
  executed: "had already run",
  cancelled: "had already been cancelled",
  error: "had already failed",
  signalled: "had already been answered",
  timed_out: "had already passed its deadline",
  resumed: "had already been resumed",
};
export const CAUSES = {
  ...TOO_LATE,
  starting: "had begun to start",
  moved: "had been moved since this dialog opened",
  out_of_range: "would still be due in the past, or else in over 100 years",
  takes_no_signal: "waited for no signal",
  forbidden: "may not be steered by you",
  not_found: "could not be found",
  gone: "had ended or left the filter meanwhile",
};
const MOST_NAMED = 10;
const LOOKS = 15;

function missedIds(answer, cause, count) {
  const ids = Object.keys(answer.missed_ids).filter((id) => answer.missed_ids[id] === cause).slice(0, MOST_NAMED);
  const more = count > ids.length ? ` and ${number(count - ids.length)} more` : "";
  return ids.length > 0 && el("p", {}, `${ids.map((id) => `#${id}`).join(", ")}${more} ${CAUSES[cause] ?? cause}.`);
}

/** Account for each of the `counted` delays that the dialog spoke of. */
export function outcome(action, answer, counted = 0) {
  const gone = Object.values(answer.missed).reduce((rest, count) => rest - count, counted - answer.count);
  const missed = Object.entries({ ...answer.missed, ...(gone > 0 && { gone }) });
  const counts = missed.map(([cause, count]) => `${number(count)} ${CAUSES[cause] ?? cause}`);
  const isTooLate = !answer.count && missed.length > 0 && missed.every(([cause]) => cause in TOO_LATE);
  const stuck = ["resume", "signal"].includes(action) ? answer.delays.filter((delay) => delay.paused_dag_id || delay.held) : [];
  const [only] = answer.count === 1 ? answer.delays : [];
  const next = new Set((only && action === "signal" ? [only] : stuck).map((delay) => delay.what_next));
  return [
    missed.length || stuck.length || !answer.count ? "warning" : "good",
    el("strong", {}, isTooLate ? "It came too late" : [`${number(answer.count)} ${DONE[action]}`, ...counts].join(", ")),
    missed.map(([cause, count]) => missedIds(answer, cause, count)),
    action === "reschedule" && only && el("p", {}, `#${only.id} is due ${stamp(only.scheduled_at)}.`),
    [...next].slice(0, 3).map((text) => el("p", {}, sentence(text))),
    answer.remembered && el("p", {}, "It also reaches the delays that runs under way arm later."),
  ];
}

/** Follow a delayed run that is tried again, until the keeper has started it or has failed again. */
export async function outcomeOfRetry(delay, onProgress) {
  onProgress({ words: "Waiting for its run to start…" });
  for (let look = 0; look < LOOKS && delay.status === "waiting" && !delay.paused_dag_id; look++) {
    await new Promise((resolve) => setTimeout(resolve, 500));
    delay = await get(`delays/${delay.id}`).catch(() => delay);
  }
  if (delay.status === "executed") return ["good", el("strong", {}, `It worked: #${delay.id} has started a run of ${delay.target_dag_id}`)];
  if (delay.status === "error") return ["bad", el("strong", {}, `#${delay.id} failed again`), delay.error_message];
  return ["warning", el("strong", {}, `The run of #${delay.id} has not started`), sentence(delay.what_next)];
}
