// The REST API.

import { root } from "./airflow.js";
import { INSTANT, stamp } from "./time.js";

const SILENCE_MS = 60_000;
export const SLOW_MS = 4000;
export const SLOW = "The ledger is slow to answer. Another program may have it locked.";
const TITLES = {
  0: "Airflow's API server does not answer",
  401: "You are no longer logged in",
  403: "You are not allowed to do this",
  404: "Not found",
  409: "Something else came first",
  413: "Check what you entered",
  422: "Check what you entered",
  503: "The ledger of delays cannot be used",
};
const LABELS = {
  // The title says so.
  "the ledger cannot be used: ": "",
  " Send it again with the same request_id to go on.": "",
  "this request_id was used for another": "your first try went through, and this is another",
  "Give each request its own id": "Close this dialog, and look at what has changed",
  "Make a new one with a dry run": "Nothing was changed. Check the new preview, and confirm again",
  "so nothing was scheduled.": "so nothing was scheduled. Check the new preview, and confirm again.",
  "Give less, or give a Unix time as until": "Give less",
  "Give it as until": "Choose “At a time”",
  delay_amount: "Amount",
  delay_unit: "Unit",
  client_id: "Client",
  target_dag_id: "DAG to run",
  dag_id: "DAG",
  key_prefix: "Key prefix",
};
// Quoted text comes first, because it is the reader's own and stays as it is.
const API_TERMS = new RegExp(String.raw`(?<!\w)'[^']*'|${INSTANT.source}|${Object.keys(LABELS).join("|")}`, "g");

/** Put the API's message into the page's own field names and time zone. */
const reword = (detail) =>
  detail
    .replace(API_TERMS, (term) => LABELS[term] ?? (term.startsWith("'") ? term : stamp(term)))
    .replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());

export class Problem extends Error {
  constructor(status, { code, detail }) {
    super(status === 401 ? "Log in again. Your search and what you have typed are kept." : reword(String(detail)));
    Object.assign(this, { status, code, title: TITLES[status] ?? `The request failed with ${status}` });
    /** An action that ends this way may have been carried out. */
    this.isUnsure = status === 0 || status >= 500;
  }
}

// A 64-bit id would be rounded as a number.
const exact = (_, value, context) =>
  Math.abs(typeof value === "number" && value) > Number.MAX_SAFE_INTEGER && context ? JSON.rawJSON(context.source) : value;
const parse = (text) => JSON.parse(text, exact);

/** Read the `data` that a dialog has as text. */
export function withData({ data, ...fields }) {
  try {
    return { ...fields, data: data && parse(data) };
  } catch {
    throw new Problem(422, { detail: 'Data is not JSON. Write it as {"approved": true}.' });
  }
}

async function readEvents(response, onProgress) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part, rest = ""; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const [, name, text] = event.match(/^event: (\w+)\ndata: (.*)$/s);
      const data = parse(text);
      if (name === "answer") return data;
      if (name === "problem") throw new Problem(data.status, data);
      onProgress(data);
    }
  }
  throw new Error("The answer was cut short.");
}

async function request(path, options, onProgress) {
  const stop = new AbortController();
  let timer;
  const restartTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => stop.abort(), SILENCE_MS);
  };
  try {
    restartTimer();
    const response = await fetch(path, { ...options, signal: stop.signal });
    dispatchEvent(new CustomEvent("answered", { detail: response.status }));
    const type = response.headers.get("Content-Type") ?? "";
    if (type.startsWith("text/event-stream")) {
      return await readEvents(response, (progress) => {
        restartTimer();
        onProgress?.(progress);
      });
    }
    const text = await response.text();
    if (response.ok) return parse(text);
    throw new Problem(response.status, type === "application/json" ? parse(text) : { detail: "See the API server's log." });
  } catch (error) {
    throw error instanceof Problem ? error : new Problem(0, { detail: "The connection failed, or no answer came." });
  } finally {
    clearTimeout(timer);
  }
}

export function address(path, parameters = {}) {
  const given = Object.entries(parameters).flatMap(([name, values]) => [values ?? []].flat().map((value) => [name, value]));
  return `${root}delays/api/v1/${path}?${new URLSearchParams(given)}`;
}

export const get = (path, parameters) => request(address(path, parameters));

export function post(path, fields, onProgress) {
  const body = JSON.stringify(fields);
  const headers = { "Content-Type": "application/json", Accept: "text/event-stream, */*", "X-Requested-With": "Delays" };
  // With keepalive the request outlasts the page. Browsers allow that only for small bodies.
  return request(address(path), { method: "POST", headers, body, keepalive: body.length < 16_000 }, onProgress);
}

export async function dagIds(part) {
  const found = await request(`${root}api/v2/dags?${new URLSearchParams({ limit: 20, dag_id_pattern: part })}`);
  return found.dags.map((dag) => dag.dag_id);
}
