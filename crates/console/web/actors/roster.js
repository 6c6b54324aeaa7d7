// Every actor of an atespace, or of all, kept up to date.
//
// Which actors there are, and their states, come from WatchActors. Tiers change without a record changing,
// so they are read: each second for the rows in sight and those that may freeze or thaw, and a page at a
// time for the rest.

import { callEach, listPage } from "../lib/api.js";
import { path, reference } from "../lib/format.js";
import { every, follow } from "../lib/live.js";
import { compare } from "../lib/table.js";
import { standing } from "../lib/tiers.js";

const RECORD_FIELDS = [
  ...["atespace", "name", "uid", "createTime"].map((field) => `metadata.${field}`),
  ...["state", "lastAssignedGeneration", "lastWake.tier", "lastWake.duration"].map(
    (field) => `status.${field}`,
  ),
  "actorTemplate",
  "labels",
];
const TIER_FIELDS = ["metadata.uid", "status.tier"];
/** As the server allows. */
const MOST_AT_ONCE = 200;

/** @typedef {Actor & {readAt?: number}} Entry */

export class Roster {
  /** By uid. @type {Map<string, Entry>} */
  #entries = new Map();
  /** While the server sends every actor again, those that it has not sent yet. @type {Set<string>} */
  #unconfirmed = new Set();
  /** As of the last time that it was asked for. @type {Entry[]} */
  #sorted = [];
  /** Since then. @type {Entry[]} */
  #added = [];
  #hasRemoved = false;
  #revision = "0";
  isComplete = false;

  /** @param {string} atespace */
  constructor(atespace) {
    this.atespace = atespace;
  }

  /** By atespace and name. */
  get actors() {
    if (this.#added.length > 0) this.#sorted = merged(this.#sorted, this.#added.splice(0).sort(byName));
    if (this.#hasRemoved)
      this.#sorted = this.#sorted.filter((it) => this.#entries.get(it.metadata.uid) === it);
    this.#hasRemoved = false;
    return this.#sorted;
  }

  /** @type {(signal: AbortSignal, inSight: () => Actor[], changed: () => void) => void} */
  keepFresh(signal, inSight, changed) {
    follow(signal, "WatchActors", {
      request: (expired) => this.#watchRequest(expired),
      fields: ["kind", "revision", ...RECORD_FIELDS.map((field) => `actor.${field}`)],
      receive: (/** @type {ActorChange[]} */ changes) => {
        changes.forEach((change) => this.#apply(change));
        if (changes.length > 0) changed();
      },
    });
    every(signal, 1000, async () => {
      const wanted = [...new Set([...inSight(), ...this.#unread(), ...this.#awake()])].slice(0, MOST_AT_ONCE);
      if (wanted.length === 0) return 100;
      const requests = wanted.map((actor) => ({ actor: reference(actor.metadata) }));
      this.#noteTiers(performance.now(), await callEach("GetActor", requests, TIER_FIELDS));
      changed();
    });
    let token = "";
    every(signal, 3000, async () => {
      if (!this.isComplete) return 100;
      if (this.#entries.size <= inSight().length) return;
      const readAt = performance.now();
      const [actors, next] = await listPage(
        "ListActors",
        "actors",
        { atespace: this.atespace },
        TIER_FIELDS,
        token,
      );
      token = next;
      this.#noteTiers(readAt, actors);
      changed();
      if (token && this.#unread().length > MOST_AT_ONCE) return 0;
    });
  }

  /** @param {boolean} expired */
  #watchRequest(expired) {
    if (expired) this.#revision = "0";
    if (this.#revision === "0") this.#unconfirmed = new Set(this.#entries.keys());
    return { atespace: this.atespace, afterRevision: this.#revision };
  }

  /** @param {ActorChange} change */
  #apply({ kind, revision, actor }) {
    this.#revision = revision ?? this.#revision;
    if (!actor) {
      for (const uid of this.#unconfirmed) this.#remove(uid);
      this.isComplete = true;
      return;
    }
    const { uid } = actor.metadata;
    const known = this.#entries.get(uid);
    this.#unconfirmed.delete(uid);
    if (kind === "CHANGE_KIND_DELETED") {
      this.#remove(uid);
    } else if (known) {
      const tier = known.status.state === actor.status.state ? known.status.tier : undefined;
      Object.assign(known, { labels: undefined }, actor, { status: { ...actor.status, tier } });
    } else {
      this.#entries.set(uid, actor);
      this.#added.push(actor);
    }
  }

  /** @param {string} uid */
  #remove(uid) {
    this.#entries.delete(uid);
    this.#unconfirmed.delete(uid);
    this.#hasRemoved = true;
  }

  #unread() {
    return this.actors.filter((actor) => standing(actor.status) === "suspended");
  }

  /** Those that were read longest ago come first. */
  #awake() {
    const awake = this.actors.filter((actor) => actor.status.state === "ACTOR_STATE_RUNNING");
    return awake.sort((a, b) => (a.readAt ?? 0) - (b.readAt ?? 0));
  }

  /** A slow read must not undo a later one. @type {(readAt: number, actors: (Actor | null)[]) => void} */
  #noteTiers(readAt, actors) {
    for (const actor of actors) {
      const entry = actor && this.#entries.get(actor.metadata.uid);
      if (!entry || (entry.readAt ?? 0) > readAt) continue;
      entry.readAt = readAt;
      entry.status.tier = actor.status.tier;
    }
  }
}

/** @type {(a: Entry, b: Entry) => number} */
const byName = (a, b) => compare(path(a.metadata), path(b.metadata));

/**
 * Joins two sorted lists. Comparing names is slow, so each of the few finds its place by bisection.
 * @type {(many: Entry[], few: Entry[]) => Entry[]}
 */
function merged(many, few) {
  const all = [];
  let next = 0;
  for (const entry of few) {
    let [low, high] = [next, many.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (byName(many[middle], entry) <= 0) low = middle + 1;
      else high = middle;
    }
    while (next < low) all.push(many[next++]);
    all.push(entry);
  }
  return all.concat(many.slice(next));
}
