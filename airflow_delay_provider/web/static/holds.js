// The holds that last, and placing and releasing one. Each dialog shows a dry run, and sends its preview.

import { zone } from "./airflow.js";
import { get, post } from "./api.js";
import { ask, define } from "./dialog.js";
import { byId, el, number, plural, show } from "./dom.js";
import { clientOf } from "./parts.js";
import { countdown, stamp } from "./time.js";
import { namesInView, scope, view } from "./view.js";

const MOST_NAMED = 3;

function covered(hold) {
  const parts = [
    hold.client_id !== null && `client ${clientOf(hold)}`,
    hold.dag_id && `DAG ${hold.dag_id}`,
    hold.key && `key ${hold.key}`,
    hold.key_prefix && `keys that start with ${hold.key_prefix}`,
  ];
  return parts.filter(Boolean).join(", ");
}

function coverage(covers, includesFired) {
  if (!covers) return "It covers no delay now. Check the spelling, unless it is for later ones.";
  return `It covers ${plural(covers, includesFired ? "delay" : "waiting delay")}.`;
}

/** Name the first few of `total` delays. */
function named(delays, total) {
  const first = delays.slice(0, MOST_NAMED);
  const state = (delay) => (delay.executed_at ? "fired, but not started" : `due ${stamp(delay.scheduled_at)}`);
  const brief = (delay) => [el("b", {}, `#${delay.id}`), ` ${delay.key ?? delay.dag_id}, `, el("span", { class: "muted" }, state(delay))];
  return [...first.map(brief), total > first.length && `… and ${number(total - first.length)} more.`];
}

function withIt({ covers, fired, keeps, ends_at }, stopsClocks) {
  const kept = `It keeps ${number(keeps)} of them ${stopsClocks ? "waiting for longer" : "past the deadline"}.`;
  return [`It lasts until ${stamp(ends_at)}. ${coverage(covers, fired)}`, covers > 0 && ` ${kept}`];
}

function withoutIt({ covers, due, kept }) {
  const later = covers - due - kept;
  const parts = [
    due > 0 && `${number(due)} due now, to fire oldest first`,
    kept > 0 && `${number(kept)} kept by another hold`,
    later > 0 && `${number(later)} not due yet`,
  ];
  return covers ? `Of its ${plural(covers, "delay")}: ${parts.filter(Boolean).join("; ")}.` : "It covers no delay.";
}

define("release", (hold) => ({
  label: "Release hold",
  effect: hold.stop_clock
    ? "The hold ends now, and each delay has as long left as it had."
    : "The hold ends now. Delays that come due before you confirm go too.",
  preview: async () => {
    const plan = await post(`holds/${hold.id}/release`, { dry_run: true });
    return { plan, lines: [[el("b", {}, `Hold #${hold.id} on ${covered(hold)}`), el("p", {}, withoutIt(plan))], ...named(plan.delays, plan.due)] };
  },
  run: async (fields, { plan }) => {
    // Counted again, because more can have come due. And counted first, because those fire at once.
    const left = await get(`holds/${hold.id}/preview`);
    await post(`holds/${hold.id}/release`, { ...fields, preview: plan.preview });
    return [left.kept ? "warning" : "good", el("strong", {}, `Hold #${hold.id} released`), left.covers > 0 && withoutIt(left)];
  },
}));

const place = ({ held_key: key, stop_clock, ...fields }) => post("holds", { ...fields, key, stop_clock: Boolean(stop_clock) });

define("hold", () => ({
  label: "Hold delays",
  effect: "No delay that matches all the fields you fill in fires until the hold ends. That includes delays armed later.",
  fields: ["of-any-key", "of-prefix", "of-client", "of-dag", "when", "clock", "why"],
  values: { client_id: view.client_id, dag_id: namesInView().dag_id, held_key: view.key, key_prefix: view.key_prefix, how: "from_now" },
  preview: async (fields) => {
    const { held_key, key_prefix, client_id, dag_id } = fields;
    if (!(held_key || key_prefix || client_id || dag_id)) return { lines: ["Fill in at least one of these fields."], isPointless: true };
    const plan = await place({ ...fields, dry_run: true });
    return { plan, lines: [withIt(plan, fields.stop_clock), ...named(plan.delays, plan.covers)] };
  },
  run: async (fields, { plan }) => {
    const { id, ends_at, covers } = await place({ ...fields, preview: plan.preview });
    return [covers ? "good" : "warning", el("strong", {}, `Hold #${id} placed`), `It lasts until ${stamp(ends_at)}. ${coverage(covers, plan.fired)}`];
  },
}));

const banner = (hold) =>
  el(
    "div",
    { class: "notice held row" },
    el(
      "div",
      { class: "grow" },
      el("strong", {}, `Hold #${hold.id} on ${covered(hold)}`, hold.covers !== null && ` covers ${plural(hold.covers, "delay")}${scope.dag_id ? " here" : ""}`),
      [`By ${hold.actor}, until ${stamp(hold.ends_at)} (`, countdown(hold.ends_at), ")", hold.stop_clock && ", with the clock stopped", hold.reason && `: ${hold.reason}`],
    ),
    hold.actions.includes("release") && el("button", { id: `release-${hold.id}`, onclick: () => ask("release", hold) }, "Release"),
  );

export function showHolds({ holds, may_hold }) {
  for (const id of ["hold", "signal-key", "cancel-key"]) byId(id).hidden = !may_hold;
  // A tab shows the holds that name its DAG, and those that cover, or may cover, one of its delays.
  const shown = holds.filter((hold) => !scope.dag_id || hold.dag_id === scope.dag_id || hold.covers !== 0);
  show(byId("holds"), [shown, zone()], () => shown.map(banner));
}

byId("hold").addEventListener("click", () => ask("hold"));
