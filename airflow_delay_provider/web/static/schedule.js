// Scheduling a run by its key. The dialog shows the server's dry run, and the request is held to it.

import { post, withData } from "./api.js";
import { ask, define } from "./dialog.js";
import { byId, el, number } from "./dom.js";
import { caution, clientOf, ifPaused, line, paragraph } from "./parts.js";
import { stamp } from "./time.js";
import { namesInView, view } from "./view.js";

const MOST_NAMED = 5;
const WILL = {
  armed: ({ scheduled_at }) => `A new run is scheduled for ${stamp(scheduled_at)}.`,
  replaced: ({ id, scheduled_at }) => `#${id} moves to ${stamp(scheduled_at)}, and gets this data.`,
  updated: ({ id }) => `A key and a time are one run, so none is added: this overwrites the data and options of #${id}. For a second run, use another key.`,
  same: ({ id }) => `Nothing changes: ${id ? `#${id}` : "a run"} was scheduled for this key and time already.`,
  kept: ({ id }) => `Nothing changes: #${id} is kept.`,
};
const DONE = {
  armed: "is scheduled",
  replaced: "has been moved",
  updated: "keeps its time, and has the new data and options",
  same: "had been scheduled for this time already",
  kept: "was kept, and nothing was scheduled",
};
const changesSomething = ({ outcome }) => ["armed", "replaced", "updated"].includes(outcome);

const request = ({ until, ...fields }) => post("delays", withData({ ...fields, at: until }));

function named(delays, fateOf) {
  const lines = delays.slice(0, MOST_NAMED).map((delay) => line(delay, el("p", {}, `Client ${clientOf(delay)}, due ${stamp(delay.scheduled_at)}. `, fateOf(delay))));
  return [...lines, delays.length > MOST_NAMED && `… and ${number(delays.length - MOST_NAMED)} more.`];
}

async function preview(entered) {
  const plan = await request({ ...entered, dry_run: true });
  const lines = [
    (plan.outcome === "updated" ? caution : paragraph)(WILL[plan.outcome](plan)),
    caution(changesSomething(plan) && plan.is_due && "That time has passed, so the run starts at once."),
    caution(changesSomething(plan) && plan.status === "cancelled" && "A remembered cancel reaches this run, so it will not start."),
    ...named(plan.changed, ({ id }) => el("b", {}, id === plan.id ? "It is changed." : "It is cancelled.")),
    ...named(plan.untouched, () => "It stays as it is."),
  ];
  return { plan, lines, isPointless: !changesSomething(plan) && !plan.changed.length };
}

async function run(entered, { plan }) {
  const delay = await request({ ...entered, preview: plan.preview });
  const willRun = changesSomething(delay) && delay.status !== "cancelled";
  const startsAtOnce = willRun && plan.is_due && !delay.held && !delay.throttled;
  return [
    willRun && !delay.paused_dag_id ? "good" : "warning",
    el("strong", {}, `${delay.id ? `#${delay.id}` : "This run"} ${DONE[delay.outcome]}`),
    startsAtOnce ? (ifPaused(delay) ?? paragraph("Its time has passed, so its run starts now.")) : paragraph(delay.what_next),
  ];
}

define("schedule", () => {
  const { dag_id, ...names } = namesInView();
  return {
    label: "Schedule run",
    effect: "A run of the DAG starts at that time, with the data as its conf. The key names it among that DAG's delayed runs.",
    fields: ["of-target", "of-key", "of-client", "with-data", "when", "if-waiting"],
    values: { ...names, target_dag_id: view.target_dag_id || dag_id, how: "from_now" },
    preview,
    run,
  };
});

byId("schedule").addEventListener("click", () => ask("schedule"));
