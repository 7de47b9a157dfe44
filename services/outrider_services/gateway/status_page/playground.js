import { byId, call, element } from "./api.js";

let running = null;

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// A chunk is one step: the accepted draft tokens, then one token of the target's own.
function showStep(choice, decoder) {
  const tokens = choice.logprobs.content;
  const pieces = tokens.map((token) => decoder.decode(new Uint8Array(token.bytes), { stream: true }));
  if (choice.finish_reason === "stop") pieces[pieces.length - 1] = ""; // the end token
  byId("reply").append(...pieces.map((piece, index) => element("span", piece, index < pieces.length - 1 ? "accepted" : "")));
}

async function send(signal) {
  const body = {
    messages: [{ role: "user", content: byId("prompt").value }],
    speculation: byId("speculation").value,
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: 0,
    logprobs: true,
    stream: true,
    store: false,
  };
  const response = await call("api", "v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const decoder = new TextDecoder();
  let firstToken, report;
  for await (const chunk of readEvents(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    firstToken ??= performance.now();
    showStep(chunk.choices[0], decoder);
    report = chunk.speculation;
  }
  const tokens = report.steps + report.accepted;
  const speed = report.steps > 1 ? `, ${((1000 * (tokens - 1)) / (performance.now() - firstToken)).toFixed(1)} a second` : "";
  return `${tokens} tokens in ${report.steps} steps${speed}.`;
}

byId("playground").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  byId("send").textContent = "Stop";
  byId("reply").replaceChildren();
  byId("summary").textContent = "";
  const outcome = await send(running.signal).catch((error) => (error.name === "AbortError" ? "Stopped." : error.message));
  byId("summary").textContent = outcome;
  byId("send").textContent = "Send";
  running = null;
});
