// The server's latest state, for every part of the page.
// `status`, `drafts`, `jobs` (a list) and `gain` are the admin routes' answers, and null until they are known.

export const snapshot = { status: null, drafts: null, jobs: null, gain: null };

const listeners = [];
export const refreshRequests = new EventTarget();

export const subscribe = (listener) => listeners.push(listener);

export function publish(changes) {
  Object.assign(snapshot, changes);
  for (const listener of listeners) listener(snapshot);
}

// Asks for a poll at once, as after an action.
export const refresh = () => refreshRequests.dispatchEvent(new Event("refresh"));
