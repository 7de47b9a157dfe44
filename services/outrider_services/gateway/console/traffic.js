// The targets' counters: in total, and over the last half minute.

import { isStale } from "./poll.js";
import { replicasOf, snapshot, sum } from "./snapshot.js";

const WINDOW_S = 30;

const COUNTERS = {
  tokens: (target) => target.completion_tokens,
  drafted: (target) => target.drafted,
  accepted: (target) => target.accepted,
  seconds: (target) => sum(Object.values(target.controller.seconds), Number),
  plainSeconds: (target) => target.controller.plain_seconds,
};
const eachCounter = (find) => Object.fromEntries(Object.entries(COUNTERS).map(([name, read]) => [name, find(read)]));

let samples = [];

export const totals = () => eachCounter((read) => sum(replicasOf("target"), read));

// Returns null until there are two polls, and while the last is stale.
// Each replica is compared with itself, so one that restarts causes no dip.
export function recent() {
  const { at } = snapshot.polls.status;
  if (samples.at(-1)?.at !== at) {
    const targets = new Map(replicasOf("target").map((target) => [target.replica, target]));
    samples = [...samples.filter((sample) => sample.at > at - WINDOW_S), { at, targets }];
  }
  if (samples.length < 2 || isStale("status")) return null;
  const first = (target) => samples.find(({ targets }) => targets.has(target.replica))?.targets.get(target.replica) ?? target;
  const gained = eachCounter((read) => sum(replicasOf("target"), (target) => read(target) - read(first(target))));
  return { ...gained, elapsed: at - samples[0].at };
}
