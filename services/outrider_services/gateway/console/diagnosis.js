// Decides whether the server is healthy, and says what is wrong if it is not.

import { count, sentence } from "./format.js";
import { labelOf } from "./lineages.js";
import { isUnreachable } from "./poll.js";
import { replicasOf } from "./snapshot.js";

// Each of a replica's errors, after the words that say what fails.
const REPLICA_ERRORS = [
  ["", (replica) => replica.error],
  [" cannot load the active draft", (replica) => replica.draft_error],
  [" cannot log requests", (replica) => replica.query_log?.error],
  [" cannot log hidden states", (replica) => replica.feature_log?.error],
  [" cannot load logged replies", (replica) => replica.shared_replies?.error],
  [" cannot read the query log", (replica) => replica.intake?.error],
  ["", (replica) => replica.drafters?.model?.available === false && "no draft replica answers"],
  ["", (replica) => replica.max_requests && replica.requests >= replica.max_requests && "new requests are refused, since --max-requests is reached"],
];

// Replicas that fail alike share a line.
function replicaProblems(replicas) {
  const failures = replicas.flatMap((replica) =>
    REPLICA_ERRORS.filter(([, read]) => read(replica)).map(([what, read]) => [replica.role, `${what}: ${read(replica)}`]),
  );
  return [...Map.groupBy(failures, String).values()].map(({ 0: [role, text], length }) => sentence(count(length, role) + text));
}

function learningProblems({ enabled, error, trainer_error }, registry) {
  if (error) return [sentence(`The registry cannot be read: ${error}`)];
  const [trainer] = replicasOf("trainer");
  return [
    registry.error?.reason === "refused" && `The drafts and jobs cannot be read. ${registry.error.message}`,
    enabled && !trainer && sentence(`No trainer is running, so nothing is learned${trainer_error ? `: ${trainer_error}` : ""}`),
    trainer?.activity === "starved" && "The trainer gets no time to run. See --train-share.",
  ];
}

// What an operator has chosen, or may want to know. None of it makes the server unhealthy.
function notes({ status: { learning }, jobs }) {
  const pins = Object.entries(learning.lineages ?? {}).filter(([, { pinned }]) => pinned);
  return [
    learning.speculation === false && "Speculation is off.",
    learning.paused && "Learning is paused.",
    ...pins.map(([lineage, { pinned }]) => `The ${labelOf(lineage)} is pinned to ${pinned}.`),
    jobs?.findLast((job) => job.finished)?.state === "failed" && "The last training job failed.",
  ].filter(Boolean);
}

function connectionVerdict({ health, status }) {
  const lost = [health.error, status.error?.reason === "stopped" && status.error].find(isUnreachable);
  if (lost) return { tone: "bad", verdict: lost.reason === "silent" ? "Not answering" : "Stopped", problems: [lost.message] };
  const problems = [status.error?.message, health.error?.message].filter(Boolean); // the list merges equal ones
  if (status.error && health.error?.status === 503) return { tone: "bad", verdict: "Not serving", problems };
  switch (status.error?.reason) {
    case undefined:
      return null;
    case "no-key":
      return { tone: "", verdict: "Needs the admin key", problems: problems.slice(1), notes: ["The server answers. Its status needs the admin key."] };
    case "wrong-key":
      return { tone: "bad", verdict: "Wrong admin key", problems };
    case "silent":
      return { tone: "warning", verdict: "No status", problems: ["The gateway answers, but its status does not arrive. The registry may hang."] };
    default:
      return { tone: "bad", verdict: "No status", problems };
  }
}

// Returns { tone, verdict, problems, notes }. The last two are lists of sentences.
export function diagnose(snapshot) {
  const { status, polls } = snapshot;
  const connection = connectionVerdict(polls);
  if (connection) return { notes: [], ...connection };
  const late = polls.status.isLate && "The status is late. A replica may be frozen, and is then left out below.";
  if (!status) return { tone: "", verdict: "Connecting", problems: late ? [late] : [], notes: [] };

  const down = polls.health.error?.message ?? (replicasOf("target").length ? null : "No target replica answers.");
  const problems = [down, late, ...learningProblems(status.learning, polls.registry), ...replicaProblems(status.replicas)].filter(Boolean);
  const [tone, verdict] = down ? ["bad", "Not serving"] : problems.length ? ["warning", "Serving, with problems"] : ["good", "Healthy"];
  return { tone, verdict, problems, notes: notes(snapshot) };
}
