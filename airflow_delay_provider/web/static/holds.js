// The holds that last, and placing and releasing one.

import { zone } from "./airflow.js";
import { get, post } from "./api.js";
import { ask, define } from "./dialog.js";
import { byId, el, number, plural, show } from "./dom.js";
import { clientOf } from "./parts.js";
import { countdown, stamp } from "./time.js";
import { namesInView, scope, view } from "./view.js";

function covered(hold) {
  const parts = [
    hold.client_id !== null && `client ${clientOf(hold)}`,
    hold.dag_id && `DAG ${hold.dag_id}`,
    hold.key && `key ${hold.key}`,
    hold.key_prefix && `keys that start with ${hold.key_prefix}`,
  ];
  return parts.filter(Boolean).join(", ");
}

const coverage = (covers) => (covers ? `It covers ${plural(covers, "waiting delay")}.` : "It covers no delay now. Check the spelling, unless it is for later ones.");

function withoutIt({ covers, due, kept }) {
  const later = covers - due - kept;
  const parts = [
    due > 0 && `${number(due)} due now, to fire oldest first`,
    kept > 0 && `${number(kept)} kept by another hold`,
    later > 0 && `${number(later)} not due yet`,
  ];
  return covers ? `Of its ${plural(covers, "delay")}: ${parts.filter(Boolean).join("; ")}.` : "It covers no delay.";
}

define("release", (hold) => {
  const countLeft = () => get(`holds/${hold.id}/preview`);
  return {
    label: "Release hold",
    effect: hold.stop_clock ? "The hold ends now, and each delay has as long left as it had." : "The hold ends now.",
    preview: async () => ({ lines: [el("b", {}, `Hold #${hold.id} on ${covered(hold)}`), withoutIt(await countLeft())] }),
    run: async (fields) => {
      // Counted first, because the delays that are due fire at once.
      const left = await countLeft();
      const ended = await post(`holds/${hold.id}/release`, fields).then(() => "released", (problem) => {
        if (problem.status !== 409) throw problem;
        return "had already ended";
      });
      return [left.kept ? "warning" : "good", el("strong", {}, `Hold #${hold.id} ${ended}`), left.covers > 0 && withoutIt(left)];
    },
  };
});

define("hold", () => ({
  label: "Hold delays",
  effect: "No delay that matches all the fields you fill in fires until the hold ends. That includes delays armed later.",
  fields: ["of-any-key", "of-prefix", "of-client", "of-dag", "when", "clock", "why"],
  values: { client_id: view.client_id, dag_id: namesInView().dag_id, held_key: view.key, key_prefix: view.key_prefix, how: "from_now" },
  unpreviewed: ["stop_clock"],
  preview: async ({ held_key: key, key_prefix, client_id, dag_id }) => {
    if (!(key || key_prefix || client_id || dag_id)) return { lines: ["Fill in at least one of these fields."], isPointless: true };
    return { lines: [coverage((await get("holds/preview", { key, key_prefix, client_id, dag_id })).covers)] };
  },
  run: async ({ held_key: key, stop_clock, ...fields }) => {
    const { id, ends_at, covers } = await post("holds", { ...fields, key, stop_clock: Boolean(stop_clock) });
    return [covers ? "good" : "warning", el("strong", {}, `Hold #${id} placed`), `It lasts until ${stamp(ends_at)}. ${coverage(covers)}`];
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
