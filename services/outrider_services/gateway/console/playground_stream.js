// One streamed reply. It asks for logprobs, because each chunk is then exactly one step, with that step's tokens.

import { CallError, call } from "./api.js";
import { sentence } from "./format.js";

const BROKEN = "The connection broke before the reply ended.";

async function* readEvents(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let unread = ""; ; ) {
      const { value, done } = await reader.read();
      if (done) break;
      const events = (unread + value).split("\n\n");
      unread = events.pop();
      for (const event of events.filter((event) => event.startsWith("data: "))) {
        if (event === "data: [DONE]") return;
        yield JSON.parse(event.slice("data: ".length));
      }
    }
  } catch {
    signal.throwIfAborted();
  }
  throw new CallError("stopped", BROKEN);
}

// A completion spells a token that is only part of a character as "bytes:\xed\xa0".
function bytesOf(name) {
  const spelled = name.match(/^bytes:((?:\\x\w\w)+)$/);
  return spelled ? spelled[1].split("\\x").slice(1).map((digits) => parseInt(digits, 16)) : new TextEncoder().encode(name);
}

function readStep({ delta, text, logprobs }) {
  if (!delta) return { reasoning: "", content: text, tokens: logprobs.tokens.map(bytesOf) };
  const tokens = logprobs.content.map((token) => token.bytes);
  return { reasoning: delta.reasoning_content ?? "", content: delta.content ?? "", tokens };
}

// `body` has `messages` for a chat, or else `prompt`. `onStep` gets each step's reasoning, content and tokens' bytes.
// Returns the reply's `speculation` report, with `tokens`, `tokensPerSecond` (null for one step) and `isCut`.
export async function streamReply(body, signal, onStep) {
  const [path, logprobs] = body.messages ? ["v1/chat/completions", true] : ["v1/completions", 0];
  const json = { ...body, logprobs, stream: true, store: false };
  // The headers come with the first token, and a busy server may take minutes to reach that.
  const response = await call("api", path, { json, signal, timeoutSeconds: 0 });
  let first, result;
  for await (const chunk of readEvents(response, signal)) {
    const now = performance.now();
    if (chunk.error) throw new CallError("refused", sentence(chunk.error.message));
    const step = readStep(chunk.choices[0]);
    first ??= { time: now, tokens: step.tokens.length };
    onStep(step);
    if (!chunk.speculation) continue;
    // The first step is left out, since its time is mostly the queue's and the prompt's.
    const tokens = chunk.speculation.steps + chunk.speculation.accepted;
    const tokensPerSecond = tokens > first.tokens && now > first.time ? (1000 * (tokens - first.tokens)) / (now - first.time) : null;
    result = { ...chunk.speculation, tokens, tokensPerSecond, isCut: chunk.choices[0].finish_reason === "length" };
  }
  if (!result) throw new CallError("stopped", BROKEN);
  return result;
}
