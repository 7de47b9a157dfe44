// The two charts of learning. Both come from the registry, so they survive a reload and a restart.

import { frame, shape, ticks } from "./chart.js";
import { count, moment, range, times } from "./format.js";
import { labelOf } from "./lineages.js";
import { contentOf } from "./widgets.js";

const LABEL_PX = 32;
const compact = new Intl.NumberFormat("en", { notation: "compact" });

export const scoredJobs = (jobs) => jobs.filter((job) => job.finished && job.held_out?.speed);

export function showCurve({ gain: { history } }) {
  const chart = frame(contentOf("curve"), history.flatMap((gain) => [gain.over_base, ...gain.intervals.over_base]));
  const counts = ticks(0, Math.max(4, ...history.map((gain) => gain.requests)), 4);
  const share = (requests) => requests / counts.at(-1);
  const describe = (gain) => `${times(gain.over_base)} (${range(gain.intervals.over_base)}) after ${count(gain.requests, "request")}`;
  let labelled = Infinity; // the newest points get their labels first

  const points = history.toReversed().map((gain) => {
    const [x, version] = [chart.x(share(gain.requests)), gain.versions[gain.drafter] ?? "base"];
    const hasRoom = labelled - x > LABEL_PX;
    if (hasRoom) labelled = x;
    return shape(
      "g",
      { class: "point" },
      shape("title", {}, `${describe(gain)}, with ${version}, on ${moment(gain.measured)}`),
      chart.interval(share(gain.requests), gain.intervals.over_base),
      shape("circle", { cx: x, cy: chart.y(gain.over_base), r: 3.5 }),
      hasRoom && shape("text", { x, y: chart.y(gain.intervals.over_base[1]) - 6, "text-anchor": "middle" }, version),
    );
  });
  const line = [{ requests: 0, over_base: 1 }, ...history].map((gain) => `${chart.x(share(gain.requests))},${chart.y(gain.over_base)}`);
  chart.draw(
    history.map(describe).join("; "),
    shape("polyline", { class: "series", points: line.join(" ") }),
    ...counts.map((requests) => chart.tick(share(requests), compact.format(requests))),
    ...points,
  );
}

export function showJobGains({ jobs }) {
  const svg = contentOf("job-gains");
  const shown = scoredJobs(jobs).slice(-Math.max(1, Math.floor((svg.clientWidth - 60) / LABEL_PX)));
  const chart = frame(svg, shown.flatMap(({ held_out }) => [held_out.speed, ...held_out.speed_interval]));
  const describe = ({ held_out, lineage, state }) => `${times(held_out.speed)} (${range(held_out.speed_interval)}) for the ${labelOf(lineage)}, ${state}`;

  const bars = shown.map((job, index) => {
    const share = (index + 0.5) / Math.max(shown.length, 4);
    const [from, to] = [chart.y(1), chart.y(job.held_out.speed)];
    return shape(
      "g",
      { class: `bar ${job.state}` },
      shape("title", {}, `${describe(job)} on ${moment(job.finished)}`),
      shape("rect", { x: chart.x(share) - 11, width: 22, y: Math.min(from, to), height: Math.max(1, Math.abs(to - from)) }),
      chart.interval(share, job.held_out.speed_interval),
      chart.tick(share, job.version ?? "–"),
    );
  });
  chart.draw(shown.map(describe).join("; "), ...bars);
}
