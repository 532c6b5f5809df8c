// What is sent to a key, whether or not a delay waits on it: a run to schedule, a signal or a cancel.

import { get, post, withData } from "./api.js";
import { ask } from "./dialog.js";
import { byId, el } from "./dom.js";
import { CAUSES, outcome } from "./outcomes.js";
import { line, sentence } from "./parts.js";
import { stamp } from "./time.js";
import { scope, view } from "./view.js";

const MOST_NAMED = 10;
const SCHEDULED = {
  armed: "is scheduled",
  replaced: "has been moved",
  updated: "keeps its time, and has the new data and options",
  same: "had been scheduled for this time already",
  kept: "was kept, and nothing was scheduled",
};

const fromView = () => ({ key: view.key, client_id: view.client_id, dag_id: scope.dag_id ?? view.dag_id });

async function withKey({ key, dag_id, target_dag_id, client_id }, status) {
  return get("delays", { key, dag_id, target_dag_id, client_id, status, order_by: "-id", limit: MOST_NAMED });
}

/** Name the delays that wait on the key, and that `isReached`. */
async function waiting(fields, isReached, otherwise) {
  if (!fields.key) return [];
  const { delays, has_more } = await withKey(fields, "waiting");
  const lines = delays.filter(isReached).map((delay) => line(delay, el("p", {}, `Due ${stamp(delay.scheduled_at)}`)));
  return has_more ? [...lines, "… and more."] : lines.length ? lines : [otherwise];
}

/** Nothing has changed: tell whether the action came too early or too late. */
async function reachedNothing(action, answer, fields) {
  const [last] = (await withKey(fields).catch(() => null))?.delays ?? [];
  const cause = last && (action === "signal" && last.signalled_at ? "signalled" : last.status);
  return [
    "warning",
    el("strong", {}, cause in CAUSES ? `It came too late for #${last.id}, which ${CAUSES[cause]}` : `Nothing waits for this ${action} yet`),
    answer.remembered && "It is remembered for the delays that runs under way arm later.",
  ];
}

function confirmByKey(action, label, more) {
  ask({
    label,
    effect: `The ${action} reaches each delay that waits on the key, and those that runs under way arm later.`,
    isFinal: action === "cancel",
    fields: ["of-key", "of-client", "of-dag", "why", ...more],
    values: fromView(),
    preview: (fields) => waiting(fields, (delay) => delay.actions.includes(action), "Nothing waits on this key now."),
    run: async (fields, onProgress) => {
      const answer = await post(`delays/${action}`, withData(fields), onProgress);
      return answer.count || Object.keys(answer.missed).length ? outcome(action, answer) : reachedNothing(action, answer, fields);
    },
  });
}

function confirmSchedule() {
  const { dag_id, ...values } = fromView();
  ask({
    label: "Schedule run",
    effect: "A run of the DAG starts at that time, with the data as its conf. The key names it among that DAG's delayed runs.",
    fields: ["of-target", "of-key", "of-client", "with-data", "when", "if-waiting"],
    values: { ...values, target_dag_id: view.target_dag_id || dag_id, how: "from_now" },
    preview: async (fields) => (fields.target_dag_id ? waiting(fields, (delay) => !delay.run_id, "No run waits under this key.") : []),
    run: async ({ until, ...fields }) => {
      const delay = await post("delays", withData({ ...fields, at: until }));
      const isNew = ["armed", "replaced", "updated"].includes(delay.outcome) && delay.status === "waiting";
      return [
        isNew && !delay.paused_dag_id ? "good" : "warning",
        el("strong", {}, `${delay.id ? `#${delay.id}` : "This run"} ${SCHEDULED[delay.outcome]}`),
        delay.what_next && sentence(delay.what_next),
      ];
    },
  });
}

byId("schedule").addEventListener("click", confirmSchedule);
byId("signal-key").addEventListener("click", () => confirmByKey("signal", "Send signal", ["with-data"]));
byId("cancel-key").addEventListener("click", () => confirmByKey("cancel", "Send cancel", []));
