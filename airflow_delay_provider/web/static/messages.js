// Outcomes and outages, which stay in sight however the page is scrolled and whatever is open.

import { byId, el } from "./dom.js";

const open = [];

// All that lies outside the topmost dialog is dimmed and cannot be clicked.
const moveToTop = () => (open.findLast((dialog) => dialog.open) ?? document.body).append(byId("messages"));

export function openModal(dialog) {
  dialog.showModal();
  open.push(dialog);
  moveToTop();
  const forget = () => {
    open.splice(open.indexOf(dialog), 1);
    moveToTop();
  };
  dialog.addEventListener("close", forget, { once: true });
}

/** Show a message. A plain success goes by itself, and any other stays until it is dismissed. */
export function say(tone, ...content) {
  const dismiss = el("button", { class: "plain", "aria-label": "Dismiss", onclick: () => message.remove() }, "✕");
  const message = el("div", { class: `notice ${tone}` }, el("div", {}, content), dismiss);
  byId("outcomes").append(message);
  if (tone === "good") setTimeout(() => message.remove(), 8000);
  return message;
}
