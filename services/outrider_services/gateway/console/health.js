import { diagnose } from "./diagnosis.js";
import { byId, element, setText } from "./dom.js";
import { percent } from "./format.js";
import { patch } from "./patch.js";
import { replicasOf, sum } from "./snapshot.js";
import { recent, totals } from "./traffic.js";
import { figures } from "./widgets.js";

function describeTraffic() {
  const [lately, all] = [recent(), totals()];
  const values = {
    "Requests in progress": String(sum(replicasOf("gateway"), (gateway) => gateway.requests)),
    "Tokens a second, lately": lately ? (lately.tokens / lately.elapsed).toFixed(1) : "–",
    "Draft tokens accepted, in all": all.drafted ? percent(all.accepted / all.drafted) : "–",
  };
  return figures(Object.entries(values));
}

export function showHealth(snapshot) {
  const { tone, verdict, problems, notes } = diagnose(snapshot);
  const items = (texts, className) => texts.map((text) => element("li", { className, "data-key": text }, text));
  byId("health").dataset.tone = tone;
  setText(byId("verdict"), verdict);
  const findings = [...items(problems, "problem"), ...items(notes, "quiet")];
  patch(byId("findings"), ...(tone === "good" ? items(["It serves requests, and no replica reports an error."], "quiet") : []), ...findings);
  patch(byId("traffic"), snapshot.status && describeTraffic());
  setText(byId("model"), snapshot.status?.model ?? "");
  document.title = ["bad", "warning"].includes(tone) ? `${verdict} · Outrider` : "Outrider";
}
