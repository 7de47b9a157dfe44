import { count, percent } from "./format.js";
import { patch } from "./patch.js";
import { Fold, contentOf, table } from "./widgets.js";

const SHOWN = 4; // of each role
const fold = new Fold();

function describe(replica) {
  switch (replica.role) {
    case "gateway":
      return `${replica.requests} of ${count(replica.max_requests, "request")}`;
    case "target":
      return `${replica.running} running, ${replica.waiting} waiting, cache ${percent(1 - replica.free_blocks / replica.total_blocks)} used, on ${replica.device}`;
    case "draft":
      return `${count(replica.requests, "request")} from ${count(replica.targets, "target")}`;
    default:
      return [replica.activity, replica.buffer && `${count(replica.buffer.records, "record")} in its buffer`].filter(Boolean).join(", ");
  }
}

export function showReplicas({ status: { replicas } }) {
  const rows = fold
    .choose(replicas, (replica, index) => replicas[index - SHOWN]?.role !== replica.role) // they are sorted by role
    .map((replica) => ({
      key: `${replica.role} ${replica.replica}`,
      cells: [replica.role, replica.replica, replica.node.slice(0, 8), replica.draft_version, describe(replica)],
    }));
  patch(contentOf("replicas"), table(["Role", "Replica", "Node", "Draft", "State"], rows), fold.button());
}
