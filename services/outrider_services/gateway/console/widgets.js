import { element } from "./dom.js";
import { range, times } from "./format.js";
import { publish } from "./snapshot.js";

export const contentOf = (id) => document.querySelector(`#${id} .content`);
export const note = (text, className = "quiet") => text && element("p", { className }, text);
export const badge = (text, tone = "") => element("span", { className: `badge ${tone}` }, text);
export const detail = (text) => (text ? element("small", {}, text) : null);

// A figure in large type, and the words that finish its sentence.
export const answer = (figure, words) => element("p", { className: "answer" }, figure, " ", element("span", {}, words));

export const figures = (pairs, className = "") =>
  element("dl", { className }, ...pairs.flatMap(([name, ...value]) => [element("dt", {}, name), element("dd", {}, ...value)]));

// A button that is off can still hold the focus.
export function button(key, text, onclick, { isOff = false, ...properties } = {}) {
  const state = { "data-key": key, "aria-disabled": Boolean(isOff), onclick: isOff ? null : onclick };
  return element("button", { type: "button", ...state, ...properties }, text);
}

// A row is { key, cells }. A narrow screen shows each row as a card, where a cell's `data-label` stands for its header.
export function table(headers, rows) {
  const cell = (content, index) => {
    const children = [content].flat().filter(Boolean);
    return element("td", { "data-label": headers[index] }, ...children);
  };
  const head = element("tr", {}, ...headers.map((header) => element("th", { scope: "col" }, header)));
  const body = rows.map(({ key, cells }) => element("tr", { "data-key": key }, ...cells.map(cell)));
  return element("table", { className: "records" }, element("thead", {}, head), element("tbody", {}, ...body));
}

// A list that shows only its main items until it is unfolded.
export class Fold {
  isOpen = false;

  choose(items, isMain) {
    const main = items.filter(isMain);
    this.numFolded = items.length - main.length;
    return this.isOpen ? items : main;
  }

  button() {
    const toggle = () => {
      this.isOpen = !this.isOpen;
      publish();
    };
    const text = this.isOpen ? "Show fewer" : `Show ${this.numFolded} more`;
    return this.numFolded > 0 && button("fold", text, toggle, { className: "fold", "aria-expanded": this.isOpen });
  }
}

// A draft against its parent. Versions from before speed was measured have only an acceptance rate.
export const speedOf = (compared) => compared?.speed && [times(compared.speed), " ", element("span", { className: "quiet" }, range(compared.speed_interval))];
