// Calls to the server. `kind` is the key that a route needs: "admin", "api", or null for none.
// Paths are relative, such as "admin/jobs", so that the page works behind a proxy's path prefix.

import { sentence } from "./format.js";
import { KEY_NAMES, askForKey, getKey } from "./keys.js";

const TIMEOUT_S = 15;
const PROXY_STATUSES = [502, 503, 504];

// Its message is a sentence for the user. `reason` is "no-key", "wrong-key", "stopped", "silent" or "refused".
export class CallError extends Error {
  constructor(reason, message, status = null) {
    super(message);
    Object.assign(this, { reason, status });
  }
}

function keyError(kind, key) {
  if (key === getKey(kind)) askForKey(kind); // or else a new key was entered while the call ran
  const name = KEY_NAMES[kind];
  return key ? new CallError("wrong-key", `The ${name} is wrong.`, 401) : new CallError("no-key", `Enter the ${name}.`, 401);
}

async function refusal(response) {
  const message = (await response.json().catch(() => null))?.error?.message;
  if (typeof message === "string" && message) return new CallError("refused", sentence(message), response.status);
  if (!PROXY_STATUSES.includes(response.status)) {
    return new CallError("refused", `The server answered with HTTP ${response.status}.`, response.status);
  }
  const reason = response.status === 504 ? "silent" : "stopped";
  return new CallError(reason, `The proxy in front of the server cannot reach it (HTTP ${response.status}).`, response.status);
}

async function request(kind, path, { method, json, body, headers, signal, timeoutSeconds = TIMEOUT_S }, read) {
  const key = kind ? getKey(kind) : "";
  if (/[^\x20-\x7e\xa0-\xff]/.test(key)) throw keyError(kind, key); // a header cannot hold it
  const timeout = new AbortController();
  const timer = timeoutSeconds && setTimeout(() => timeout.abort(), 1000 * timeoutSeconds);
  try {
    const response = await fetch(path, {
      method: method ?? (json || body ? "POST" : "GET"),
      body: json ? JSON.stringify(json) : body,
      headers: { ...(json && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }), ...headers },
      signal: AbortSignal.any([timeout.signal, signal].filter(Boolean)),
      cache: "no-store",
    });
    if (response.ok) return await read(response);
    throw response.status === 401 && kind ? keyError(kind, key) : await refusal(response);
  } catch (error) {
    if (error instanceof CallError || signal?.aborted) throw error;
    if (timeout.signal.aborted) throw new CallError("silent", `The server has not answered for ${timeoutSeconds} seconds.`);
    if (error instanceof SyntaxError) throw new CallError("refused", `The answer from ${path} is not JSON.`);
    throw new CallError("stopped", "The server has stopped, or the network cannot reach it.");
  } finally {
    clearTimeout(timer);
  }
}

// Returns the response, for a stream. The timeout ends when its headers arrive, and 0 means none.
// The options are fetch's, with `json` for a body to POST. If `signal` aborts the call, it throws an AbortError.
export const call = (kind, path, options = {}) => request(kind, path, options, (response) => response);

// Returns the parsed body, which must arrive within the timeout.
export const callJson = (kind, path, options = {}) => request(kind, path, options, (response) => response.json());
