// The two keys. A kind is "admin" or "api". They are kept in sessionStorage, which survives a reload and ends with the tab.

import { element } from "./dom.js";

export const KEY_NAMES = { admin: "admin key", api: "API key" };

const events = new EventTarget();
const keys = { admin: "", api: "" };
const entryOf = (kind) => `outrider ${kind} ${location.pathname}`; // one host may have a server under each path

try {
  for (const kind in keys) keys[kind] = sessionStorage.getItem(entryOf(kind)) ?? "";
} catch {
  // A browser that blocks storage keeps the keys until the next reload.
}

export const getKey = (kind) => keys[kind];
export const askForKey = (kind) => events.dispatchEvent(new Event(`${kind} refused`));
export const onKeyChange = (kind, listener) => events.addEventListener(`${kind} changed`, listener);

export function setKey(kind, key) {
  keys[kind] = key;
  try {
    if (key) sessionStorage.setItem(entryOf(kind), key);
    else sessionStorage.removeItem(entryOf(kind));
  } catch {
    // as above
  }
  events.dispatchEvent(new Event(`${kind} changed`));
}

// Returns a form that stays hidden until the server refuses the key. Its field's id is `id`. Put it in no other form.
export function keyForm(kind, id = `${kind}-key`) {
  const name = KEY_NAMES[kind];
  const field = element("input", { id, type: "password", autocomplete: "off", required: true });
  const label = element("label", {}, name[0].toUpperCase() + name.slice(1), field);
  const form = element("form", { className: "controls key", hidden: true }, label, element("button", {}, "Use key"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setKey(kind, field.value.trim());
  });
  events.addEventListener(`${kind} refused`, () => (form.hidden = false));
  onKeyChange(kind, () => {
    form.reset();
    form.hidden = true;
  });
  return form;
}
