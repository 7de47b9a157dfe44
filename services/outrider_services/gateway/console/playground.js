// Fills <section id="playground"> with a conversation, in which each message is either sent or compared.

import { CallError } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { keyForm } from "./keys.js";
import { compare, comparisonViews } from "./playground_compare.js";
import { buttons, form, message, readSettings } from "./playground_form.js";
import { ReplyView } from "./playground_reply.js";
import { streamReply } from "./playground_stream.js";

const SILENCE_S = 10;

let history = []; // the messages that the next request repeats
let running = null; // the AbortController of the turn in progress

const turns = element("div");
const log = element("div", { className: "log", hidden: true, tabIndex: 0, role: "region", "aria-label": "Conversation" }, turns);
const status = element("p", { id: "playground-status", role: "status" });
const plainNote = element("p", { className: "quiet plain", hidden: true }, "This model has no chat template, so it continues the text so far.");
const introduction = element(
  "p",
  { className: "quiet" },
  "Compare answers a message with speculation off, with the base draft and with the learned one: in turn, with one seed, and with nothing cached or remembered. ",
  element("mark", { className: "accepted" }, "Accepted draft tokens"),
  " are underlined. Requests from here ask not to be stored or learned from.",
);
const login = keyForm("api", "playground-key");
byId("playground").append(element("h2", {}, "Playground"), introduction, plainNote, log, form, login, status);

function report(text, isError = false) {
  setText(status, text);
  status.className = isError ? "error" : "quiet";
}

// The buttons stay focusable, or the keyboard would lose its place whenever one is pressed.
function setRunning(controller) {
  running = controller;
  buttons.send.ariaDisabled = buttons.compare.ariaDisabled = String(Boolean(running));
  buttons.stop.ariaDisabled = String(!running);
}

const asPrompt = (messages) => messages.map(({ role, content }, index) => (index && role === "user" ? "\n" : "") + content).join("");

async function generate(view, { messages, ...fields }, signal) {
  let timer;
  function expectStep() {
    clearTimeout(timer);
    report(`${view.title}: generating…`);
    timer = setTimeout(() => report(`The server has sent nothing for ${SILENCE_S} seconds. Still waiting.`, true), 1000 * SILENCE_S);
  }
  function onStep(step) {
    expectStep();
    view.addStep(step);
  }
  view.say("Generating…");
  expectStep();
  try {
    const input = plainNote.hidden ? { messages } : { prompt: asPrompt(messages) };
    view.finish(await streamReply({ ...input, ...fields }, signal, onStep));
    return view.result;
  } catch (error) {
    if (plainNote.hidden && error.status === 400 && error.message.includes("no chat template")) {
      plainNote.hidden = false;
      return generate(view, { messages, ...fields }, signal);
    }
    view.say(signal.aborted ? "Stopped." : error.message, signal.aborted ? "cut" : "error");
    throw error;
  } finally {
    clearTimeout(timer);
  }
}

async function takeTurn(text, isComparison, signal) {
  const settings = readSettings();
  const views = isComparison ? comparisonViews() : [new ReplyView(settings.model ?? "Reply")];
  const verdict = element("p", { className: "verdict" });
  const question = element("div", { className: "question text", dir: "auto" }, text);
  const replies = element("div", { className: isComparison ? "replies compared" : "replies" }, ...views.map((view) => view.node));
  const turn = element("div", { className: "turn" }, question, replies, verdict);
  turns.append(turn);
  log.hidden = false;
  log.scrollTop = 0; // which is its end
  const messages = [...history, { role: "user", content: text }];
  const waiting = new Set(views);
  function run(view, fields = {}) {
    waiting.delete(view);
    return generate(view, { messages, ...settings, ...fields }, signal);
  }

  const [first] = views;
  let failure = null;
  try {
    if (isComparison) verdict.textContent = await compare(views, run);
    else await run(first);
  } catch (error) {
    failure = error;
    for (const view of waiting) view.say("Not run.");
  }
  if (!turn.isConnected) return; // a new conversation has begun
  if (first.result || (signal.aborted && first.content)) {
    history = [...messages, { role: "assistant", content: first.content, reasoning_content: first.reasoning || null }];
  } else {
    message.value ||= text; // to be sent again
    if (first.content || first.reasoning) verdict.textContent = "This turn is left out of the conversation.";
    else turn.remove();
    log.hidden = !turns.children.length;
  }
  if (!failure) return report("Finished.");
  report(signal.aborted ? "Stopped." : failure.message, !signal.aborted);
  if (!signal.aborted && !(failure instanceof CallError)) throw failure;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  const [text, controller] = [message.value, new AbortController()];
  message.value = "";
  setRunning(controller);
  await takeTurn(text, event.submitter === buttons.compare, controller.signal).finally(() => setRunning(null));
});
login.addEventListener("submit", () => {
  report("");
  message.focus();
});
buttons.stop.addEventListener("click", () => running?.abort());
byId("playground").addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
buttons.clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  log.hidden = true;
  report("");
  message.focus();
});
setRunning(null);
