export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const times = (ratio) => `${ratio.toFixed(2)}×`;
export const range = ([low, high]) => `${low.toFixed(2)}–${high.toFixed(2)}`;
export const moment = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString();

// The server's messages start in lower case and have no full stop. A name such as v3 or max_tokens keeps its case.
export const sentence = (text) => text.replace(/^[a-z](?=[a-z']*[,:]?( |$))/, (first) => first.toUpperCase()) + (/[.?]$/.test(text) ? "" : ".");
