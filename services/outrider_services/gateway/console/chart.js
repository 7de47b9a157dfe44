// Axes for ratios around 1, and the marks that both charts draw.

import { patch } from "./patch.js";

const MARGIN = { left: 46, right: 14, top: 20, bottom: 22 };

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

// Round numbers that span `low` to `high` in about `steps` steps.
export function ticks(low, high, steps) {
  const least = (high - low) / steps;
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((size) => size >= least * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

// The vertical axis spans 1 and all of `ratios`. `x` places a share of the width, and `y` a ratio.
export function frame(svg, ratios) {
  const { width, height } = svg.getBoundingClientRect();
  const levels = ticks(Math.min(1, ...ratios), Math.max(1.04, ...ratios), 4);
  const [low, high] = [levels[0], levels.at(-1)];
  const x = (share) => MARGIN.left + share * (width - MARGIN.left - MARGIN.right);
  const y = (ratio) => MARGIN.top + ((high - ratio) / (high - low)) * (height - MARGIN.top - MARGIN.bottom);
  const across = (ratio, kind) => shape("line", { class: kind, x1: x(0), x2: x(1), y1: y(ratio), y2: y(ratio) });
  const grid = levels.flatMap((level) => [
    across(level, "grid"),
    shape("text", { x: x(0) - 8, y: y(level) + 4, "text-anchor": "end" }, `${level.toFixed(2)}×`),
  ]);
  return {
    x,
    y,
    tick: (share, text) => shape("text", { x: x(share), y: height - 4, "text-anchor": "middle" }, text),
    interval: (share, [from, to]) => shape("line", { class: "interval", x1: x(share), x2: x(share), y1: y(from), y2: y(to) }),
    draw(description, ...marks) {
      svg.ariaLabel = description;
      patch(svg, shape("g", {}, ...grid, across(1, "baseline")), ...marks);
    },
  };
}
