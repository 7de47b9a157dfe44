// The playground's fields and buttons.

import { callJson } from "./api.js";
import { element } from "./dom.js";
import { onKeyChange } from "./keys.js";

const button = (name, text, properties) => element("button", { id: `playground-${name}`, ...properties }, text);
const number = (name, properties) => element("input", { id: `playground-${name}`, type: "number", required: true, ...properties });

export const message = element("textarea", {
  id: "playground-message",
  rows: 2,
  required: true,
  value: "Why is the sky blue?",
  placeholder: "Enter sends. Shift+Enter starts a new line.",
  "aria-label": "Message",
});
export const buttons = {
  send: button("send", "Send", { className: "primary" }),
  compare: button("compare", "Compare"),
  stop: button("stop", "Stop", { type: "button" }),
  clear: button("clear", "New conversation", { type: "button" }),
};
const limit = number("limit", { min: 1, value: 128 });
const temperature = number("temperature", { min: 0, max: 2, step: "any", value: 0 });
const model = element("select", { id: "playground-model" });
const modelLabel = element("label", { hidden: true }, "Model", model);
const settings = [modelLabel, element("label", {}, "Token limit", limit), element("label", {}, "Temperature", temperature)];

export const form = element(
  "form",
  {},
  message,
  element("div", { className: "row" }, ...[Object.values(buttons), settings].map((group) => element("div", { className: "controls" }, ...group))),
);

export const readSettings = () => ({
  model: model.value || null,
  max_tokens: limit.valueAsNumber,
  temperature: temperature.valueAsNumber,
});

// The choice appears only if there are LoRA adapters. The base model's further names would add nothing to it.
async function listModels() {
  const listing = await callJson("api", "v1/models").catch(() => null); // sending a message names the cause
  if (!listing || model.length) return;
  const choices = listing.data.filter(({ parent }, index) => parent || !index);
  model.append(...choices.map(({ id, parent }) => element("option", { value: id }, parent ? `${id} (adapter)` : id)));
  modelLabel.hidden = choices.length < 2;
}

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit(buttons.send);
});
form.addEventListener("submit", () => model.length || listModels());
onKeyChange("api", listModels);
listModels();
