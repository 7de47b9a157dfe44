// Text from the server or a user reaches the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

// element("button", { type: "button", "aria-label": "Stop", onclick }, "Stop"). A name with a dash, and `role`, set an
// attribute. Any other name sets a property. Children are nodes or text, and null or false is left out.
export function element(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") node.setAttribute(name, value);
    else node[name] = value;
  }
  node.append(...children.filter((child) => (child ?? false) !== false));
  return node;
}

// It leaves equal text alone, so that a selection survives and a screen reader does not repeat itself.
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}
