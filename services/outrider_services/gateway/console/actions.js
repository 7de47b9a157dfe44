// Changes the server: confirms, gets the admin key if the server wants it, sends, and reports what came of it.

import { callJson } from "./api.js";
import { element } from "./dom.js";
import { clock } from "./format.js";
import { keyForm } from "./keys.js";
import { refresh } from "./snapshot.js";

const KEY_REASONS = ["no-key", "wrong-key"];

const title = element("h2", { id: "dialog-title" });
const text = element("p", { id: "dialog-text" });
const login = element("div", { onsubmit: () => finish(true) }, keyForm("admin", "dialog-key"));
const back = element("button", { id: "dismiss", type: "button", onclick: () => finish(false) }, "Not now");
const agree = element("button", { id: "confirm", type: "button", className: "primary", onclick: () => finish(true) });
const labels = { "aria-labelledby": title.id, "aria-describedby": text.id };
const dialog = element("dialog", labels, title, text, login, element("div", { className: "controls choices" }, back, agree));
document.body.append(dialog);
let settle = null; // of the last question

function finish(goesOn) {
  dialog.close();
  settle(goesOn);
}

// For Escape. The event comes a frame late, when the dialog may already hold another question.
dialog.onclose = () => dialog.open || settle(false);

// With no `verb`, it asks for the admin key. Returns whether to go on.
function ask({ question, effect, verb }) {
  [title.textContent, text.textContent, agree.textContent] = [question, effect, verb ?? ""];
  [agree.hidden, login.hidden] = [!verb, Boolean(verb)];
  settle?.(false);
  dialog.showModal(); // it focuses the first control, which for a confirmation is the one that changes nothing
  return new Promise((resolve) => (settle = resolve));
}

async function send(path, json) {
  for (;;) {
    try {
      return await callJson("admin", `admin/${path}`, { json });
    } catch (error) {
      if (!KEY_REASONS.includes(error.reason)) throw error;
      const effect = "Unless the server was given --admin-key, the key is in the file admin-key in its state folder.";
      if (!(await ask({ question: error.message, effect }))) throw new Error("Nothing was changed: that needs the admin key.");
    }
  }
}

// `section` is the id of the section that reports. `confirm` is { question, effect, verb }.
// `done` takes the server's answer, and returns a sentence about it.
export async function act(section, { path, json = {}, confirm, done }) {
  const outcome = document.querySelector(`#${section} .outcome`);
  if (outcome.ariaBusy || dialog.open || (confirm && !(await ask(confirm)))) return;
  Object.assign(outcome, { textContent: "Waiting for the server…", className: "outcome", ariaBusy: "true" });
  try {
    outcome.textContent = done(await send(path, json));
  } catch (error) {
    outcome.textContent = error.message + (error.reason === "silent" ? " The change may still take effect." : "");
    outcome.classList.add("error");
  }
  // It stays on the page while the server moves on.
  if (outcome.textContent) outcome.append(" ", element("time", { className: "quiet" }, clock(Date.now() / 1000)));
  outcome.ariaBusy = null;
  outcome.scrollIntoView({ block: "nearest" });
  refresh();
}
