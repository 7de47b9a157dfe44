// A lineage is one drafter's versions: "eagle" for all traffic, or "eagle/sql" for a domain or an adapter.

import { replicasOf, snapshot } from "./snapshot.js";

const adapters = () => replicasOf("target").flatMap((target) => Object.entries(target.adapters));

// The fields by which the admin routes name it.
export function fieldsOf(lineage) {
  const [drafter, domain] = lineage.split("/");
  return { drafter, domain };
}

export function labelOf(lineage) {
  const { drafter, domain } = fieldsOf(lineage);
  if (!domain) return drafter === "model" ? "draft model" : `${drafter} head`;
  if (!domain.includes("@")) return `domain ${domain}`;
  return `adapter ${adapters().find(([, own]) => own === domain)?.[0] ?? domain}`;
}

// A domain whose versions were all rolled back is not among `drafts.lineages`.
export function withVersions({ lineages, versions } = snapshot.drafts) {
  return [...new Set([...Object.keys(lineages), ...versions.map((version) => version.lineage)])];
}

// Those, and the domains and adapters that have no draft yet.
export function trainable() {
  const main = snapshot.drafts.versions[0]?.lineage;
  const logged = Object.keys(replicasOf("trainer")[0]?.buffer?.domains ?? {});
  const domains = [...adapters().map(([, domain]) => domain), ...logged].filter((domain) => main && domain);
  return [...new Set([...withVersions(), ...domains.map((domain) => `${main}/${domain}`)])];
}
