// One word for where an actor stands: its tier, or its state when that says more.

import { h } from "./dom.js";
import { word } from "./format.js";

/** In the order in which they are shown. */
export const STANDINGS = {
  running: "Using CPU and memory",
  frozen: "Stopped in memory until its next request",
  resident: "Suspended, with its sandbox still in memory",
  local: "Suspended on the node's disk, ready to restore",
  packed: "Suspended on the node's disk, as it is stored",
  remote: "Suspended, and only in storage",
  suspended: "Its tier has not been read yet",
  new: "It has no state of its own yet",
  changing: "Resuming, suspending, reverting or being deleted",
  crashed: "Its workload or its sandbox failed",
};

/** @typedef {keyof typeof STANDINGS} Standing */

/** The tier may be older than the state, and counts only if it fits. @type {(status: ActorStatus) => Standing} */
export function standing({ state, tier, lastAssignedGeneration }) {
  switch (state) {
    case "ACTOR_STATE_RUNNING":
      return tier === "TIER_FROZEN" ? "frozen" : "running";
    case "ACTOR_STATE_SUSPENDED":
      if (!lastAssignedGeneration) return "new";
      return tier && !["TIER_RUNNING", "TIER_FROZEN"].includes(tier)
        ? /** @type {Standing} */ (word(tier))
        : "suspended";
    default:
      return state === "ACTOR_STATE_CRASHED" ? "crashed" : "changing";
  }
}

/** @type {(tone: string, text: string, title?: string) => HTMLElement} */
export const badge = (tone, text, title = "") => h("span", { className: `badge ${tone}`, title }, text);

/** @param {ActorStatus} status */
export function tierBadge(status) {
  const name = standing(status);
  return badge(name, name === "changing" ? word(status.state) : name, STANDINGS[name]);
}
