// The holds that last, and placing and releasing one.

import { zone } from "./airflow.js";
import { get, post } from "./api.js";
import { ask } from "./dialog.js";
import { byId, el, number, plural, show } from "./dom.js";
import { clientOf } from "./parts.js";
import { countdown, stamp } from "./time.js";
import { scope, view } from "./view.js";

function covered(hold) {
  const parts = [
    hold.client_id !== null && `client ${clientOf(hold)}`,
    hold.dag_id && `DAG ${hold.dag_id}`,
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

function confirmRelease(hold) {
  const name = el("b", {}, `Hold #${hold.id} on ${covered(hold)}`);
  const preview = () => get(`holds/${hold.id}/preview`);
  ask({
    label: "Release hold",
    effect: "The hold ends now.",
    lines: [name],
    preview: async () => [name, withoutIt(await preview())],
    run: async (fields) => {
      // Counted first, because the delays that are due fire at once.
      const left = await preview();
      const ended = await post(`holds/${hold.id}/release`, fields).then(() => "released", (problem) => {
        if (problem.status !== 409) throw problem;
        return "had already ended";
      });
      return [left.kept ? "warning" : "good", el("strong", {}, `Hold #${hold.id} ${ended}`), left.covers > 0 && withoutIt(left)];
    },
  });
}

function confirmHold() {
  ask({
    label: "Hold delays",
    effect: "No delay that matches all the fields you fill in fires until the hold ends. That includes delays armed later.",
    fields: ["of-client", "of-dag", "of-prefix", "when", "why"],
    values: { how: "from_now", client_id: view.client_id, dag_id: scope.dag_id ?? view.dag_id, key_prefix: view.key_prefix },
    preview: async ({ client_id, dag_id, key_prefix }) =>
      client_id || dag_id || key_prefix ? [coverage((await get("holds/preview", { client_id, dag_id, key_prefix })).covers)] : [],
    run: async (fields) => {
      const { id, ends_at, covers } = await post("holds", fields);
      return [covers ? "good" : "warning", el("strong", {}, `Hold #${id} placed`), `It lasts until ${stamp(ends_at)}. ${coverage(covers)}`];
    },
  });
}

const banner = (hold) =>
  el(
    "div",
    { class: "notice held row" },
    el(
      "div",
      { class: "grow" },
      el("strong", {}, `Hold #${hold.id} on ${covered(hold)}`, hold.covers !== null && ` covers ${plural(hold.covers, "delay")}${scope.dag_id ? " here" : ""}`),
      [`By ${hold.actor}, until ${stamp(hold.ends_at)} (`, countdown(hold.ends_at), ")", hold.reason && `: ${hold.reason}`],
    ),
    hold.actions.includes("release") && el("button", { id: `release-${hold.id}`, onclick: () => confirmRelease(hold) }, "Release"),
  );

export function showHolds({ holds, may_hold }) {
  for (const id of ["hold", "signal-key", "cancel-key"]) byId(id).hidden = !may_hold;
  // A tab shows the holds that name its DAG, and those that cover, or may cover, one of its delays.
  const shown = holds.filter((hold) => !scope.dag_id || hold.dag_id === scope.dag_id || hold.covers !== 0);
  show(byId("holds"), [shown, zone()], () => shown.map(banner));
}

byId("hold").addEventListener("click", confirmHold);
