// Answers one message with speculation off, with the base draft and with the learned one.

import { times } from "./format.js";
import { ReplyView } from "./playground_reply.js";

const NO_DRAFT = "This server has no draft model or head in service, so it has nothing to learn.";
const NONE_SERVES = "The base draft serves this request. Nothing is learned yet, or a pin or a rollback has set it aside.";

const randomNumbers = (size) => crypto.getRandomValues(new Uint32Array(size));

export const comparisonViews = () => ["Speculation off", "Base draft", "Learned draft"].map((title) => new ReplyView(title));

// `generate(view, fields)` fills a view, and returns its result. Returns the verdict.
export async function compare([off, base, learned], generate) {
  const [seed] = randomNumbers(1);
  // One runs at a time, or they would share steps. With a salt of its own, none finds another's prefix or reply.
  const run = (view, speculation) => generate(view, { speculation, seed, cache_salt: randomNumbers(4).join("-") });
  // Even a reply without speculation names the version that would have drafted for it.
  const { draft_version: version } = await run(off, "off");
  if (version === null) base.setTitle("Lookup, with no draft");
  if (version === null || version === "base") learned.say(version ? NONE_SERVES : NO_DRAFT);
  await run(base, { version: "base" });
  if (version !== null && version !== "base") {
    const served = (await run(learned, "auto")).draft_version;
    learned.setTitle(served && served !== "base" ? `Learned draft ${served}` : "Learned draft (it has left service)");
  }
  return judge(off, [base, learned].filter((view) => view.result));
}

function judge(off, others) {
  const differing = others.filter((view) => view.content !== off.content || view.reasoning !== off.reasoning);
  const texts = differing.length
    ? "The texts differ, so their speeds do not compare exactly. The conversation goes on from the first."
    : `${others.length > 1 ? "All three" : "Both"} texts are the same.`;
  const speeds = others.map(({ title, result }) => {
    if (!result.drafted) return `${title}: no draft tokens were verified.`;
    if (!result.tokensPerSecond || !off.result.tokensPerSecond) return `${title}: too short to time.`;
    return `${title}: ${times(result.tokensPerSecond / off.result.tokensPerSecond)} the speed of plain decoding.`;
  });
  const isUnused = others.some(({ result }) => !result.drafted);
  const why = isUnused ? ["The server drafts only where it expects a gain, and never while speculation is turned off."] : [];
  return [texts, ...speeds, ...why].join(" ");
}
