// The server's latest state, for every part of the page.
// `status`, `drafts`, `jobs` (a list) and `gain` are the admin routes' answers, and null until they are known.
// `polls` has how each of the three polls is doing: its last `error`, and the time `at` which it last succeeded.

export const snapshot = { status: null, drafts: null, jobs: null, gain: null, polls: { health: {}, status: {}, registry: {} } };

const listeners = [];
export const refreshRequests = new EventTarget();

export const subscribe = (listener) => listeners.push(listener);

export function publish(changes = {}) {
  Object.assign(snapshot, changes);
  for (const listener of listeners) {
    try {
      listener(snapshot);
    } catch (error) {
      reportError(error); // the other parts and the polls go on
    }
  }
}

// Asks for a poll at once, as after an action.
export const refresh = () => refreshRequests.dispatchEvent(new Event("refresh"));

export const replicasOf = (role) => snapshot.status?.replicas.filter((replica) => replica.role === role) ?? [];
export const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
