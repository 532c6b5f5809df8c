// The holds that last, and placing and releasing one.

import { zone } from "./airflow.js";
import { post } from "./api.js";
import { ask } from "./dialog.js";
import { byId, el, show } from "./dom.js";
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

function confirmRelease(hold) {
  ask({
    label: "Release hold",
    effect: "The delays that fell due meanwhile fire now, oldest first.",
    lines: [`Hold #${hold.id} on ${covered(hold)}`],
    run: async () => {
      await post(`holds/${hold.id}/release`, {});
      return ["good", el("strong", {}, `Hold #${hold.id} released`)];
    },
  });
}

function confirmHold() {
  ask({
    label: "Hold delays",
    effect: "No delay that matches all the fields you fill in fires until the hold ends. That includes delays armed later.",
    fields: ["matching", "when", "why"],
    values: { how: "from_now", client_id: view.client_id, dag_id: scope.dag_id ?? view.dag_id, key_prefix: view.key_prefix },
    onRepeat: "Look at the holds on the page first, or there may be two to release.",
    run: async (fields) => {
      const hold = await post("holds", fields);
      return ["good", el("strong", {}, `Hold #${hold.id} placed`), `It lasts until ${stamp(hold.ends_at)}.`];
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
      el("strong", {}, `Hold #${hold.id} on ${covered(hold)}`),
      [`By ${hold.actor}, until ${stamp(hold.ends_at)} (`, countdown(hold.ends_at), ")", hold.reason && `: ${hold.reason}`],
    ),
    hold.actions.includes("release") && el("button", { id: `release-${hold.id}`, onclick: () => confirmRelease(hold) }, "Release"),
  );

export function showHolds({ holds, may_hold }) {
  byId("hold").hidden = !may_hold;
  show(byId("holds"), [holds, zone()], () => holds.map(banner));
}

byId("hold").addEventListener("click", confirmHold);
