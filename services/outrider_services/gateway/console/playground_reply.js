// Shows one reply: its reasoning and text with the accepted draft tokens marked, and then its figures.

import { element } from "./dom.js";
import { count } from "./format.js";

// Finds the token that each character of the server's text came from. That text is what the tokens spell, except that
// it lacks markers such as <think>, and may come a few steps late.
class TokenTracker {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #spelled = ""; // by the tokens, and not yet seen in the text
  #tokens = []; // one for each code unit of that

  // A step is the accepted draft tokens, and then one token of the target's own.
  addStep(tokens) {
    tokens.forEach((bytes, index) => {
      const piece = this.#decoder.decode(new Uint8Array(bytes), { stream: true });
      this.#spelled += piece;
      this.#tokens.push(...Array(piece.length).fill({ isAccepted: index < tokens.length - 1 }));
    });
  }

  // Returns the text in pieces, one for each token. A character that no token spells has no token.
  split(text) {
    const pieces = [];
    let next = this.#spelled.startsWith(text) ? 0 : Math.max(0, this.#spelled.lastIndexOf(text));
    for (const character of text) {
      const found = this.#spelled.indexOf(character, next);
      const token = this.#tokens[found];
      if (token) next = found + character.length;
      if (token && token === pieces.at(-1)?.token) pieces.at(-1).text += character;
      else pieces.push({ token, text: character });
    }
    this.#spelled = this.#spelled.slice(next);
    this.#tokens.splice(0, next);
    return pieces;
  }
}

export class ReplyView {
  reasoning = "";
  content = "";
  result = null; // once the reply is whole
  #tracker = new TokenTracker();
  #title = element("h3");
  #reasoning = element("div", { className: "text", dir: "auto" });
  #thoughts = element("details", { className: "reasoning", open: true, hidden: true }, element("summary", {}, "Reasoning"), this.#reasoning);
  #content = element("div", { className: "text content", dir: "auto" });
  #footer = element("footer");
  node = element("article", { className: "reply" }, this.#title, this.#thoughts, this.#content, this.#footer);

  constructor(title) {
    this.setTitle(title);
  }

  setTitle(title) {
    this.title = this.#title.textContent = title;
  }

  // In place of figures.
  say(text, className = "quiet") {
    this.#footer.replaceChildren(element("p", { className }, text));
  }

  addStep({ reasoning, content, tokens }) {
    this.#tracker.addStep(tokens);
    this.#write(this.#reasoning, reasoning);
    this.#write(this.#content, content);
    this.reasoning += reasoning;
    this.content += content;
    if (reasoning) this.#thoughts.hidden = false;
  }

  finish(result) {
    this.result = result;
    const { tokens, steps, drafted, accepted, tokensPerSecond, isCut } = result;
    const figure = (number, unit) => element("span", {}, element("strong", {}, number), ` ${unit} `);
    const speed = tokensPerSecond && figure(tokensPerSecond.toFixed(1), "tokens a second");
    const drafts = drafted ? `${accepted.toLocaleString("en")} of ${count(drafted, "draft token")} accepted.` : "No draft tokens.";
    this.#footer.replaceChildren(
      element("p", { className: "cut", hidden: !isCut }, isCut && `Cut at the limit of ${count(tokens, "token")}.`),
      element("p", { className: "speeds" }, speed, figure((tokens / steps).toFixed(2), "tokens a step")),
      element("p", { className: "counts quiet" }, `${count(tokens, "token")} in ${count(steps, "step")}.`),
      element("p", { className: "drafts quiet" }, drafts),
    );
  }

  #write(node, text) {
    for (const piece of text ? this.#tracker.split(text) : []) {
      node.append(piece.token?.isAccepted ? element("mark", { className: "accepted" }, piece.text) : piece.text);
    }
  }
}
