// How much faster than plain decoding the server is, and the switch for speculation.

import { act } from "./actions.js";
import { element } from "./dom.js";
import { count, moment, times } from "./format.js";
import { patch } from "./patch.js";
import { WINDOW_S, recent, totals } from "./traffic.js";
import { answer, button, contentOf, note } from "./widgets.js";

const SWITCH_OFF = {
  question: "Turn speculation off?",
  effect: "Every request is then decoded plainly, on every replica, until you turn it on again. A restart does not undo it.",
  verb: "Turn off",
};

const estimate = (counted, when) =>
  counted?.tokens && counted.seconds && counted.plainSeconds && [counted.plainSeconds / counted.seconds, `estimated from the ${count(counted.tokens, "token")} ${when}`];

// Each is a ratio and where it comes from. The one that best describes the server as it is now comes first.
function listFigures(gain) {
  const live = estimate(recent(), `of the last ${WINDOW_S} seconds`);
  const total = estimate(totals(), "since the server started");
  const drafts = gain?.current ? "" : ", with other drafts";
  const replay = gain?.measured && [gain.over_plain, `measured in a replay of ${count(gain.prompts, "prompt")} on ${moment(gain.measured)}${drafts}`];
  return [live, ...(gain?.current ? [replay, total] : [total, replay])].filter(Boolean);
}

function describe(learning) {
  if (learning.speculation === false) return [answer("Off", ""), note("Speculation is off, so the server decodes plainly.")];
  const [best, ...others] = listFigures(learning.gain);
  if (!best) return [answer("Not known yet", ""), note("The server has decoded nothing yet. Send it a request.")];
  const [ratio, source] = best;
  return [
    answer(times(ratio), "as fast as plain decoding"),
    note(`This is ${source}.`),
    ...others.map(([other, from]) => note(`${times(other)} is ${from}.`)),
  ];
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
