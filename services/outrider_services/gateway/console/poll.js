// Keeps the snapshot current. /admin/status waits 8 s for a frozen replica, so it cannot tell a silent server from a slow
// replica in time. /health does that, since the gateway answers it alone.

import { CallError, callJson } from "./api.js";
import { getKey, onKeyChange } from "./keys.js";
import { publish, refresh, refreshRequests, snapshot } from "./snapshot.js";

export const PERIOD_S = 2;
export const SILENCE_S = 5;
const LATE_S = PERIOD_S + SILENCE_S; // so that a silent server is not first blamed on a replica
const STATUS_TIMEOUT_S = 12;

export const isUnreachable = (error) => ["stopped", "silent"].includes(error?.reason);

// Whether a poll's figures may no longer hold.
export function isStale(source) {
  const { health, [source]: poll } = snapshot.polls;
  return Boolean(poll.error || poll.isWaiting || isUnreachable(health.error));
}

// Returns a function that polls at once. It drops a poll that is under way, whose answer may be older than an action.
function repeat(name, read) {
  const poll = snapshot.polls[name];
  let running, next;

  async function run() {
    running?.abort();
    clearTimeout(next);
    if (document.hidden) return;
    const { signal } = (running = new AbortController());
    let isLate = false;
    const lateness = setTimeout(() => {
      poll.isWaiting = poll.isLate = isLate = true;
      publish();
    }, 1000 * LATE_S);
    const [changes, error] = await read(signal).then((answer) => [answer, null], (failure) => [{}, failure]);
    clearTimeout(lateness);
    if (signal.aborted) return;
    next = setTimeout(run, 1000 * PERIOD_S);
    if (error && !(error instanceof CallError)) throw error;
    Object.assign(poll, { error, isLate, isWaiting: false }, !error && { at: Date.now() / 1000 });
    publish(changes);
  }

  run();
  return run;
}

async function readHealth(signal) {
  await callJson(null, "health", { signal, timeoutSeconds: SILENCE_S });
  if (isUnreachable(snapshot.polls.health.error)) refresh();
  return {};
}

async function readStatus(signal) {
  return { status: await callJson("admin", "admin/status", { signal, timeoutSeconds: STATUS_TIMEOUT_S }) };
}

// One at a time, since a browser opens only six connections to a host, and the playground needs three.
async function readRegistry(signal) {
  const read = (name) => callJson("admin", `admin/${name}`, { signal });
  return { jobs: (await read("jobs")).jobs, drafts: await read("drafts"), gain: await read("gain") };
}

function forgetFigures() {
  snapshot.polls.status.at = snapshot.polls.registry.at = null;
  publish({ status: null, drafts: null, jobs: null, gain: null });
}

export function startPolling() {
  const [health, ...others] = [repeat("health", readHealth), repeat("status", readStatus), repeat("registry", readRegistry)];
  refreshRequests.addEventListener("refresh", () => others.forEach((run) => run()));
  document.addEventListener("visibilitychange", () => [health, ...others].forEach((run) => run()));
  onKeyChange("admin", () => {
    if (!getKey("admin")) forgetFigures();
    refresh();
  });
}
