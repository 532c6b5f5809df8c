// What `airflow delays check` says, folded into one line.

import { get } from "./api.js";
import { byId, el, show } from "./dom.js";
import { sentence } from "./parts.js";

const TONES = { ok: "good", warning: "warning", fault: "bad" };

export async function refreshHealth() {
  const health = await get("health").catch(() => null);
  const checks = health?.checks ?? [];
  const named = (status) => {
    const names = checks.filter((each) => each.status === status).map((each) => each.check);
    return names.length > 0 && `${status} in ${names.join(", ")}`;
  };
  const summary = health ? ["fault", "warning"].map(named).filter(Boolean).join("; ") || "all is well" : "unknown";
  byId("health").className = TONES[health?.status] ?? "cancelled";
  byId("health-summary").textContent = `Health: ${summary}`;
  show(byId("checks"), checks, () =>
    checks.map(({ check, status, detail }) => [
      el("dt", {}, check),
      el("dd", {}, el("span", { class: `badge ${TONES[status]}` }, status), " ", sentence(detail)),
    ]),
  );
}
