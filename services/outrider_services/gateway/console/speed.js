// How much faster than plain decoding the server is, and the switch for speculation.

import { act } from "./actions.js";
import { element } from "./dom.js";
import { count, moment, times } from "./format.js";
import { patch } from "./patch.js";
import { recent, totals } from "./traffic.js";
import { answer, button, contentOf, figures, note } from "./widgets.js";

const SWITCH_OFF = {
  question: "Turn speculation off?",
  effect: "Every request is then decoded plainly, on every replica, until you turn it on again. A restart does not undo it.",
  verb: "Turn off",
};

function estimate(counted, name, when) {
  if (!(counted?.tokens && counted.seconds && counted.plainSeconds)) return null;
  return { name, ratio: counted.plainSeconds / counted.seconds, source: `Estimated from the ${count(counted.tokens, "token")} decoded ${when}.` };
}

function replayed(gain) {
  if (!gain?.measured) return null;
  const source = `Predicted for one request at a time, by a replay ${gain.current ? "" : "with other drafts "}on ${moment(gain.measured)}.`;
  return { name: gain.current ? "In the last replay" : "In an older replay", ratio: gain.over_plain, source };
}

// The large figure is the one that best describes the server as it is now.
function describe({ speculation, gain }) {
  if (speculation === false) return [answer("Off", ""), note("Speculation is off, so the server decodes plainly.")];
  const [live, total] = [estimate(recent(), "Just now", "just now"), estimate(totals(), "Since the start", "since the server started")];
  const [best, ...others] = [live, ...(gain?.current ? [replayed(gain), total] : [total, replayed(gain)])].filter(Boolean);
  if (!best) return [answer("Not known yet", ""), note("The server has decoded nothing yet. Send it a request.")];
  const rest = figures(others.map(({ name, ratio }) => [name, times(ratio)]));
  return [answer(times(best.ratio), "as fast as plain decoding"), note(best.source), rest];
}

function switchSpeculation(enabled) {
  const done = () => `Speculation is ${enabled ? "on" : "off"}.`;
  act("speed", { path: "speculation", json: { enabled }, confirm: !enabled && SWITCH_OFF, done });
}

export function showSpeed({ status: { learning } }) {
  const isOn = learning.speculation !== false;
  const toggle = button("speculation", `Turn speculation ${isOn ? "off" : "on"}`, () => switchSpeculation(!isOn), { isOff: learning.error });
  patch(contentOf("speed"), ...describe(learning), element("div", { className: "controls foot" }, toggle));
}
