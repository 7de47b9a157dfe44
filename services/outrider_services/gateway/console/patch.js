// Redraws in place, so that the focus, a selection and an open list all survive a poll.

import { setText } from "./dom.js";

// Siblings are matched by `data-key`, or else by their tag and their order.
function byKey(nodes) {
  const counts = {};
  const keyOf = (node) => node.dataset?.key ?? `${node.nodeName} ${(counts[node.nodeName] = (counts[node.nodeName] ?? 0) + 1)}`;
  return new Map(nodes.map((node) => [keyOf(node), node]));
}

function patchNode(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) return setText(old, wanted.textContent);
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = wanted.onclick;
  patchChildren(old, [...wanted.childNodes]);
}

function patchChildren(parent, children) {
  const [olds, wanted] = [byKey([...parent.childNodes]), byKey(children)];
  for (const [key, old] of olds) if (!wanted.has(key)) old.remove();
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const old = olds.get(key);
    if (old) patchNode(old, child);
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? child, next);
  }
}

// Makes `parent` hold these nodes, leaving out any that is falsy. If the focused one goes, its section's heading takes over.
export function patch(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  patchChildren(parent, children.filter(Boolean));
  if (focused && focused !== document.activeElement) {
    (focused.isConnected ? focused : parent.closest("section").querySelector("h2")).focus({ preventScroll: true });
  }
}
