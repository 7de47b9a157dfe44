// The training jobs: start, follow and cancel one, and pause learning.

import { act } from "./actions.js";
import { byId, element } from "./dom.js";
import { moment, sentence } from "./format.js";
import { fieldsOf, labelOf, trainable } from "./lineages.js";
import { patch } from "./patch.js";
import { Fold, badge, button, contentOf, detail, note, speedOf, table } from "./widgets.js";

const SHOWN = 4;
const TONES = { running: "busy", promoted: "good", failed: "bad" };
const SPEED_IN_REASON = /[\d.]+ times as fast \([\d.]+ to [\d.]+\), /; // it has its own column
const fold = new Fold();

function start() {
  const lineage = byId("lineage").value;
  act("jobs", { path: "jobs", json: fieldsOf(lineage), done: (job) => `Queued ${job.id} for the ${labelOf(lineage)}.` });
}

function cancel(job) {
  const confirm = {
    question: `Cancel this job for the ${labelOf(job.lineage)}?`,
    effect: "Whatever it has trained is discarded. The draft that serves stays as it is.",
    verb: "Cancel the job",
  };
  act("jobs", { path: `jobs/${encodeURIComponent(job.id)}/cancel`, confirm, done: () => `Cancelled ${job.id}.` });
}

const pause = (paused) => act("jobs", { path: "learning", json: { paused }, done: () => `Learning ${paused ? "is paused" : "has resumed"}.` });

function controls({ enabled, paused }) {
  const options = trainable().map((lineage) => element("option", { value: lineage, "data-key": lineage }, labelOf(lineage)));
  return element(
    "div",
    { className: "controls" },
    element("label", { hidden: options.length < 2 }, "Train the", element("select", { id: "lineage" }, ...options)),
    button("start", "Start a job", start, { className: "primary", isOff: !enabled }),
    button("pause", paused ? "Resume learning" : "Pause learning", () => pause(!paused), { isOff: !enabled }),
  );
}

function describeResult(job, paused) {
  if (job.finished) return job.reason && sentence(job.reason.replace(SPEED_IN_REASON, ""));
  if (job.state === "queued") return paused ? "It waits until learning is resumed." : "It waits for the trainer.";
  const phase = sentence(job.phase ?? "starting").slice(0, -1);
  return [`${phase}, ${Math.round(100 * job.progress)}%${paused ? ", paused" : ""}`, element("progress", { value: job.progress, "aria-label": phase })];
}

function row(job, paused) {
  const cells = [
    [moment(job.created), detail(`${job.id}, ${job.trigger}`)],
    labelOf(job.lineage),
    badge(job.version ? `${job.state} ${job.version}` : job.state, TONES[job.state]),
    speedOf(job.held_out),
    describeResult(job, paused),
    !job.finished && button("cancel", "Cancel", () => cancel(job), { "aria-label": `Cancel ${job.id}` }),
  ];
  return { key: job.id, cells };
}

export function showJobs({ jobs, status }) {
  const learning = status?.learning ?? {};
  const rows = fold.choose(jobs.toReversed(), (job, index) => index < SHOWN || !job.finished).map((job) => row(job, learning.paused));
  patch(
    contentOf("jobs"),
    controls(learning),
    note(learning.enabled === false && "This server runs with --no-learn, so it trains nothing."),
    rows.length ? table(["Job", "For", "State", "Speed over its parent", "Result", "Action"], rows) : note("No job has run yet."),
    fold.button(),
  );
}
