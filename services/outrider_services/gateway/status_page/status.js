import { byId, call, element } from "./api.js";
import { drawChart } from "./chart.js";

const PERIOD_MS = 2000;
const KEPT_SAMPLES = 900;
const SMOOTHING = 5; // samples
const KEPT_ROWS = 6;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const moment = (seconds) => seconds && new Date(seconds * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
const times = (ratio) => (ratio ? `${ratio.toFixed(2)}×` : "–");
const bounds = (interval) => (interval ? `(${interval.map((bound) => bound.toFixed(2)).join("–")})` : "");
const scores = (compared) => compared && `${percent(compared.acceptance)} vs ${percent(compared.parent_acceptance)}`;
const gateSpeed = (compared) => compared?.speed && `${times(compared.speed)} ${bounds(compared.speed_interval)}`;
const get = async (path) => (await call("admin", `admin/${path}`)).json();

const samples = [];
const swaps = [];
let previous = null;

function counters(target) {
  return {
    tokens: target.completion_tokens,
    drafts: target.drafted_by_position[0],
    hits: target.accepted_by_position[0],
    seconds: sum(Object.values(target.controller.seconds)),
    plainSeconds: target.controller.plain_seconds,
  };
}

// Differences are taken for each replica, so that one which restarts causes no dip below zero.
function record(status) {
  const time = performance.now() / 1000;
  const targets = status.replicas.filter((replica) => replica.role === "target");
  const now = new Map(targets.map((target) => [target.replica, counters(target)]));
  const active = status.learning.active ?? previous?.active;
  if (previous) {
    const gained = (key) => sum([...now].map(([name, values]) => values[key] - (previous.now.get(name) ?? values)[key]));
    const keys = ["tokens", "drafts", "hits", "seconds", "plainSeconds"];
    samples.push({ time, elapsed: time - previous.time, ...Object.fromEntries(keys.map((key) => [key, gained(key)])) });
    if (samples.length > KEPT_SAMPLES) samples.shift();
    if (previous.active && active !== previous.active) swaps.push({ time, label: active });
  }
  previous = { time, now, active };
}

function ratios(above, below, scale = 1) {
  return samples.map(({ time }, index) => {
    const recent = samples.slice(Math.max(0, index + 1 - SMOOTHING), index + 1);
    const total = (key) => sum(recent.map((sample) => sample[key]));
    return { time, value: total(below) ? (scale * total(above)) / total(below) : null };
  });
}

function fillTable(id, headers, rows) {
  const row = (tag, cells) => {
    const node = document.createElement("tr");
    node.append(...cells.map((cell) => element(tag, cell || "–")));
    return node;
  };
  byId(id).replaceChildren(row("th", headers), ...rows.map((cells) => row("td", cells)));
}

function describe(replica) {
  switch (replica.role) {
    case "gateway":
      return `${replica.requests} of ${replica.max_requests} requests`;
    case "target": {
      const cache = percent(1 - replica.free_blocks / replica.total_blocks);
      const draft = replica.drafters.model?.available === false ? ", no draft replica" : "";
      const off = replica.speculation ? "" : ", speculation switched off";
      return `${replica.running} running, ${replica.waiting} waiting, cache ${cache}${draft}${off}`;
    }
    case "draft":
      return `${replica.requests} requests of ${replica.targets} targets`;
    default:
      return [replica.activity, replica.buffer && `${replica.buffer.records} records`].filter(Boolean).join(", ");
  }
}

function showGain(gain) {
  byId("gain").textContent = times(gain?.current && gain.over_base);
  const missing = gain?.reason ? `(${gain.reason})` : "";
  byId("gain-note").textContent = gain?.current ? `${bounds(gain.intervals.over_base)}, in a replay of ${gain.prompts} prompts` : missing;
}

function showStatus(status) {
  const speed = ratios("tokens", "elapsed");
  const gateways = status.replicas.filter((replica) => replica.role === "gateway");
  const speedUp = ratios("plainSeconds", "seconds").at(-1)?.value;
  byId("model").textContent = status.model;
  byId("speed").textContent = speed.at(-1)?.value?.toFixed(1) ?? "–";
  byId("speed-up").textContent = times(speedUp);
  showGain(status.learning.gain);
  byId("requests").textContent = sum(gateways.map((gateway) => gateway.requests));
  byId("active").textContent = previous.active ?? "none";
  drawChart(byId("speed-chart"), speed, swaps);
  drawChart(byId("acceptance-chart"), ratios("hits", "drafts", 100), swaps, 100);
  const rows = status.replicas.map((entry) => [entry.role, entry.replica, entry.node.slice(0, 8), entry.draft_version, describe(entry)]);
  fillTable("replicas", ["Role", "Replica", "Node", "Draft", "State"], rows);
}

function showLearning(drafts, jobs) {
  const state = (version) => {
    const lineage = drafts.lineages[version.lineage];
    if (version.version === lineage?.active) return lineage.pinned ? "pinned" : "active";
    return version.state.replace("_", " ");
  };
  const newest = (items) => items.slice(-KEPT_ROWS).reverse();
  const versions = newest(drafts.versions).map((entry) => [entry.version, state(entry), entry.lineage, moment(entry.created), scores(entry.held_out), gateSpeed(entry.held_out)]);
  fillTable("versions", ["Version", "State", "Drafter", "Made", "Acceptance, against its parent", "Speed"], versions);
  const progress = (job) => (job.phase ? `${job.phase} ${Math.round(100 * job.progress)}%` : job.state);
  const rows = newest(jobs).map((job) => [moment(job.created), progress(job), job.lineage, job.trigger, job.reason]);
  fillTable("jobs", ["Made", "State", "Drafter", "Trigger", "Result"], rows);
}

function findProblems(status) {
  const ofReplica = (entry) => [entry.draft_error, entry.query_log?.error, entry.feature_log?.error, entry.intake?.error, entry.error];
  const hasTarget = status.replicas.some((replica) => replica.role === "target");
  const { error, trainer_error } = status.learning;
  return [hasTarget ? null : "No target is running.", error, trainer_error, ...status.replicas.flatMap(ofReplica)];
}

async function refresh() {
  let problems = [];
  try {
    const status = await get("status");
    record(status);
    showStatus(status);
    problems = findProblems(status);
    if (!status.learning.error) showLearning(await get("drafts"), (await get("jobs")).jobs);
  } catch (error) {
    problems.push(error instanceof TypeError ? "The server does not answer." : error.message);
  }
  byId("problems").textContent = [...new Set(problems.filter(Boolean))].join("\n");
  byId("problems").hidden = !byId("problems").textContent;
  setTimeout(refresh, PERIOD_MS);
}

refresh();
