// Connects the sections to the snapshot, and starts the polls.

import { scoredJobs, showCurve, showJobGains } from "./curves.js";
import { byId, element, setText } from "./dom.js";
import { showDrafts } from "./drafts.js";
import { clock } from "./format.js";
import { showGain } from "./gain.js";
import { showHealth } from "./health.js";
import { showJobs } from "./jobs.js";
import { askForKey, getKey, keyForm, onKeyChange, setKey } from "./keys.js";
import { isStale, startPolling } from "./poll.js";
import { showReplicas } from "./replicas.js";
import { publish, subscribe } from "./snapshot.js";
import { showSpeed } from "./speed.js";

const hasDrafts = ({ drafts }) => drafts?.versions.length;

// By id: whether there is anything to show, and what shows it.
const SECTIONS = {
  speed: [({ status }) => status, showSpeed],
  gain: [({ gain }) => gain, showGain],
  curve: [({ gain }) => gain?.history.length, showCurve],
  "job-gains": [({ jobs }) => jobs && scoredJobs(jobs).length, showJobGains],
  jobs: [hasDrafts, showJobs],
  drafts: [hasDrafts, showDrafts],
  replicas: [({ status }) => status, showReplicas],
};

// The verdict on health is always fresh, so its mark names only the last status.
function markIfStale(id, source, polls) {
  const section = byId(id);
  const mark = section.querySelector(".stale-mark") ?? section.querySelector("h2").appendChild(element("span", { className: "stale-mark" }));
  const isOld = section.classList.toggle("stale", Boolean(polls[source].at && isStale(source)));
  setText(mark, isOld ? `${id === "health" ? "Last status at" : "Stale since"} ${clock(polls[source].at)}` : "");
}

function showKeyButton() {
  setText(byId("switch-key"), getKey("admin") ? "Forget key" : "Admin key");
}

// All are revealed before any is drawn, since a chart's width depends on its neighbour.
subscribe((snapshot) => {
  markIfStale("health", "status", snapshot.polls);
  for (const [id, [hasContent]] of Object.entries(SECTIONS)) {
    byId(id).hidden = !hasContent(snapshot);
    markIfStale(id, byId(id).dataset.source, snapshot.polls);
  }
});
subscribe(showHealth);
for (const [id, [, show]] of Object.entries(SECTIONS)) subscribe((snapshot) => byId(id).hidden || show(snapshot));
addEventListener("resize", () => publish());

const login = keyForm("admin");
byId("login").append(login);
login.addEventListener("submit", () => byId("health").querySelector("h2").focus()); // the form is hidden by now
byId("switch-key").onclick = () => {
  if (getKey("admin")) return setKey("admin", "");
  askForKey("admin");
  byId("admin-key").focus();
};
onKeyChange("admin", showKeyButton);
showKeyButton();
startPolling();
