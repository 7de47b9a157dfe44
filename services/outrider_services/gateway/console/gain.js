// How much of the speed learning has brought, from the trainer's last replay.

import { act } from "./actions.js";
import { element } from "./dom.js";
import { count, range, sentence, times } from "./format.js";
import { patch } from "./patch.js";
import { replicasOf } from "./snapshot.js";
import { answer, button, contentOf, figures, note } from "./widgets.js";

function compare(gain) {
  const speeds = { "Plain decoding": 1, "A new server": gain.over_plain / gain.over_base, "After learning": gain.over_plain };
  const max = Math.max(...Object.values(speeds));
  const bar = (value) => element("progress", { max, value, "aria-hidden": true });
  return figures(Object.entries(speeds).map(([name, value]) => [name, bar(value), times(value)]), "bars");
}

function describe(gain, isSpeculating) {
  if (!gain.measured) return [answer("Not measured", ""), note(sentence(gain.reason))];
  const warnings = [
    !isSpeculating && "Speculation is off, so the server gains nothing now.",
    !gain.current && "This is out of date: other drafts serve now.",
    gain.error && sentence(`The last measurement failed: ${gain.error}`),
  ];
  return [
    answer(times(gain.over_base), `as fast as a new server${gain.current ? "" : ", with other drafts"}`),
    compare(gain),
    note(`From a replay of ${count(gain.prompts, "held-out prompt")}, one at a time. The 95% interval is ${range(gain.intervals.over_base)}.`),
    ...warnings.map((warning) => note(warning, "warning")),
  ];
}

export function showGain({ gain, status }) {
  const isOff = status?.learning.enabled === false;
  const measure = () => act("gain", { path: "gain", done: () => "" });
  const isAtWork = replicasOf("trainer")[0]?.activity === "measuring";
  const text = gain.measuring ? (isAtWork ? "Measuring…" : "Waiting for the trainer…") : "Measure now";
  const controls = element("div", { className: "controls foot" }, button("measure", text, measure, { isOff: isOff || gain.measuring }));
  patch(contentOf("gain"), ...describe(gain, status?.learning.speculation !== false), controls);
}
