// Keeping the reader's search and half-filled dialog through a login that has expired.
// The way to the login and back makes a new entry in the browser's history, so `view.js` alone would lose them.

import { openDialog, reopen } from "./dialog.js";
import { keep, place, view } from "./view.js";

const NAME = `${place} before the login`;
let isLoggedOut = false;

addEventListener("answered", ({ detail: status }) => (isLoggedOut = status === 401));

// Whoever leaves the page: the reader by our button, or Airflow's own UI when it meets the same refusal.
addEventListener("pagehide", () => isLoggedOut && sessionStorage.setItem(NAME, JSON.stringify({ view, dialog: openDialog() })));

/** Bring the search back. Return a function that brings the dialog back, for when the page has loaded. */
export function afterLogin() {
  const kept = JSON.parse(sessionStorage.getItem(NAME));
  sessionStorage.removeItem(NAME);
  if (kept) keep(kept.view);
  return () => kept?.dialog && reopen(kept.dialog);
}
