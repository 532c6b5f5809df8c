// Building the page. Text only ever becomes a text node, so it cannot become markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => [children].flat(Infinity).filter((child) => child || child === 0);

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const shown = new WeakMap();

/** Rebuild a container only if what it shows has changed, and give the focus back by id. */
export function show(container, model, build) {
  const signature = JSON.stringify(model);
  if (shown.get(container) === signature) return;
  shown.set(container, signature);
  const focused = container.contains(document.activeElement) && document.activeElement.id;
  container.replaceChildren(...present(build()));
  if (!focused) return;
  const heir = byId(focused) ?? container.closest("dialog")?.querySelector("button") ?? byId("total");
  heir.focus({ preventScroll: true });
}

export const number = (value) => value.toLocaleString("en-US");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
