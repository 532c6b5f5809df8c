// The REST API.

import { root } from "./airflow.js";

const TITLES = {
  0: "Airflow's API server does not answer",
  401: "You are no longer logged in",
  403: "You are not allowed to do this",
  404: "Not found",
  422: "Check what you entered",
  503: "The ledger of delays cannot be used",
};

export class Problem extends Error {
  constructor(status, { code, detail }) {
    super(status === 401 ? "Reload the page to log in again." : detail.replace(/^[a-z](?=[a-z]* )/, (c) => c.toUpperCase()));
    Object.assign(this, { status, code, title: TITLES[status] ?? `The request failed with ${status}` });
  }
}

// A 64-bit id would be rounded as a number.
const exact = (_, value, context) =>
  Math.abs(typeof value === "number" && value) > Number.MAX_SAFE_INTEGER && context ? JSON.rawJSON(context.source) : value;

async function request(path, options) {
  let response, text;
  try {
    response = await fetch(path, { ...options, signal: AbortSignal.timeout(60_000) });
    text = await response.text();
  } catch {
    throw new Problem(0, { detail: "Check your connection." });
  }
  if (response.ok) return JSON.parse(text, exact);
  const isOurs = response.headers.get("Content-Type") === "application/json";
  throw new Problem(response.status, isOurs ? JSON.parse(text) : { detail: "See the API server's log." });
}

export function get(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== "" && value != null);
  return request(`api/v1/${path}?${new URLSearchParams(given)}`);
}

export const post = (path, body) =>
  request(`api/v1/${path}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Requested-With": "Delays" },
    body: JSON.stringify(body),
  });

export async function dagIds(part) {
  const found = await request(`${root}api/v2/dags?${new URLSearchParams({ limit: 20, dag_id_pattern: part })}`);
  return found.dags.map((dag) => dag.dag_id);
}
