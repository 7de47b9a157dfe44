// Text from the server reaches the page only through textContent and text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// `kind` is "admin" or "api". A key stays in its field, which appears once the server asks for it.
export async function call(kind, path, options = {}) {
  const key = byId(`${kind}-key`).value.trim();
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  if (response.status === 401) {
    byId(`${kind}-login`).hidden = false;
    throw new Error(`Enter the ${kind === "api" ? "API" : "admin"} key.`);
  }
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `HTTP ${response.status}`);
}
