// Fitting into Airflow's UI: its theme, its time zone and its pages.

import { el } from "./dom.js";

export const isFramed = parent !== window;
export const root = new URL("..", location.href).pathname;

const COLOURS = `bg bg-muted fg fg-muted fg-info border border-emphasized
  brand-solid brand-subtle brand-focus-ring deferred-solid success-solid failed-solid`.split(/\s+/);
const own = document.documentElement;
const host = parent.document.documentElement;

function copyTheme() {
  const style = parent.getComputedStyle(host);
  own.classList.toggle("dark", host.classList.contains("dark"));
  own.style.fontFamily = style.getPropertyValue("--chakra-fonts-body");
  for (const name of COLOURS) own.style.setProperty(`--${name}`, style.getPropertyValue(`--chakra-colors-${name}`));
}

export function followTheme() {
  if (isFramed) {
    new MutationObserver(copyTheme).observe(host, { attributeFilter: ["class"] });
    return copyTheme();
  }
  const chosen = localStorage.getItem("theme") ?? "system";
  const isDark = chosen === "system" ? matchMedia("(prefers-color-scheme: dark)").matches : chosen === "dark";
  own.classList.toggle("dark", isDark);
}

/** The zone chosen in Airflow's user menu, or else the browser's, as in Airflow. */
export const zone = () =>
  JSON.parse(localStorage.getItem("timezone")) ?? Intl.DateTimeFormat().resolvedOptions().timeZone;

function follow(event) {
  if (!isFramed || event.ctrlKey || event.metaKey || event.shiftKey) return;
  // A link in Airflow's frame cannot load the top page, so its router is given the address instead.
  event.preventDefault();
  parent.history.pushState({ idx: (parent.history.state?.idx ?? 0) + 1 }, "", event.currentTarget.href);
  parent.dispatchEvent(new PopStateEvent("popstate"));
}

/** Link to a DAG, a run or a task instance: the narrowest that `place` names. */
export function link(text, place, id) {
  const { dag_id, run_id, task_id, map_index } = place;
  const parts = ["dags", dag_id];
  if (run_id) parts.push("runs", run_id);
  if (task_id) parts.push("tasks", task_id);
  if (task_id && map_index >= 0) parts.push("mapped", map_index);
  return el("a", { id, href: root + parts.map(encodeURIComponent).join("/"), onclick: follow }, text);
}

/** Keep the frame at the address that Airflow's heading stands for. Return false if this page must go. */
export function stayWithHeading() {
  const frame = window.frameElement;
  if (!frame) return true;
  // A new address would add a step to the browser's history, beside Airflow's own. A frame that is put in anew adds none.
  const putInAnew = () => frame.parentNode.insertBefore(frame, frame.nextSibling);
  new MutationObserver(putInAnew).observe(frame, { attributeFilter: ["src"] });
  const query = (address) => String(new URL(address).searchParams);
  if (query(frame.src) === query(location.href)) return true;
  document.body.hidden = true;
  location.replace(frame.src);
  return false;
}

/** Airflow's frame may neither download nor leave, so the link is made in the page around it. */
const clickOutside = (link) => Object.assign(parent.document.createElement("a"), link).click();
export const download = (href, fileName) => clickOutside({ href, download: fileName });

export function logIn() {
  const next = parent.location.pathname + parent.location.search;
  clickOutside({ href: `${root}api/v2/auth/login?${new URLSearchParams({ next })}` });
}
