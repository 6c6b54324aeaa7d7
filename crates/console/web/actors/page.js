// The list of actors, under a summary of their tiers.

import { listUsage } from "../lib/api.js";
import { button, empty, fill, h, heading, searchBox, tags } from "../lib/dom.js";
import { age, bytes, count, duration, milliseconds, path, word } from "../lib/format.js";
import { every } from "../lib/live.js";
import { actorLink, href, remember } from "../lib/routes.js";
import { Table } from "../lib/table.js";
import { STANDINGS, standing, tierBadge } from "../lib/tiers.js";
import { parseFilter } from "./filter.js";
import { launchButton } from "./launch.js";
import { Roster } from "./roster.js";

const ORDER = Object.keys(STANDINGS);
const ALWAYS_COUNTED = ORDER.slice(0, ORDER.indexOf("remote") + 1);

/** So that coming back from an actor costs nothing. @type {WeakMap<Caller, Roster>} */
const rosters = new WeakMap();

/** @param {View} view */
export function actorsPage(view) {
  const { signal, atespace, caller } = view;
  const kept = rosters.get(caller);
  const roster = kept?.atespace === atespace ? kept : new Roster(atespace);
  rosters.set(caller, roster);
  /** @type {Map<string, number>} */
  let memory = new Map();
  let tier = view.query.get("tier") ?? "";

  const table = actorTable(view, (actor) => memory.get(path(actor.metadata)) ?? 0);
  const total = h("span", "total");
  const bar = h("div", "spread");
  const search = searchBox("Filter by name, label=value, state:suspended or template:name", refilter);
  search.value = view.query.get("q") ?? "";
  search.onkeydown = (event) => {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    table.focusRow(0);
  };
  const tiles = Object.entries(STANDINGS).map(([name, title]) => {
    const choose = () => {
      tier = tier === name ? "" : name;
      refilter();
    };
    return Object.assign(button("", choose, `tile ${name}`), { title, name });
  });

  function refilter() {
    remember(href("actors", { atespace, q: search.value, tier }));
    table.element.scrollTop = 0;
    draw();
  }

  function draw() {
    const all = roster.actors;
    const matching = all.filter(parseFilter(search.value));
    /** @type {Partial<Record<string, Actor[]>>} */
    const groups = Object.groupBy(matching, (actor) => standing(actor.status));
    const shown = tier ? (groups[tier] ?? []) : matching;
    for (const tile of tiles) {
      const size = groups[tile.name]?.length ?? 0;
      tile.hidden = size === 0 && tile.name !== tier && !ALWAYS_COUNTED.includes(tile.name);
      tile.ariaPressed = String(tile.name === tier);
      fill(tile, h("span", "badge", tile.name), h("b", size ? "" : "quiet", count(size)));
    }
    fill(bar, ...ORDER.map((name) => groups[name] && share(name, groups[name].length)));
    const part = shown.length < all.length && `${count(shown.length)} of `;
    fill(total, part, count(all.length), !roster.isComplete && "…");
    table.show(shown, roster.isComplete ? nothing(all.length) : empty("Loading…"));
  }

  roster.keepFresh(signal, () => table.inSight, draw);
  every(signal, 3000, async () => {
    memory = new Map((await listUsage(atespace)).map((it) => [path(it.actor), Number(it.memoryBytes ?? 0)]));
    draw();
  });
  draw();
  const summary = h(
    "section",
    { className: "card summary", ariaLabel: "Tiers" },
    h("div", "tiles", ...tiles),
    bar,
  );
  return h("div", "page", heading("Actors", total, search, launchButton(view)), summary, table.element);
}

/** @type {(name: string, size: number) => HTMLElement} */
function share(name, size) {
  const element = h("span", name);
  element.style.flexGrow = String(size);
  return element;
}

/** @param {number} total */
function nothing(total) {
  if (total > 0) return empty("No actor matches", "Change the filter, or the chosen tier.");
  return empty("No actors yet", "Launch one here, or run ", h("code", {}, "hibernal run IMAGE"), ".");
}

/** @type {(view: View, memory: (actor: Actor) => number) => Table<Actor>} */
function actorTable(view, memory) {
  const wake = (/** @type {Actor} */ actor) => milliseconds(actor.status.lastWake?.duration);
  /** @type {(import("../lib/table.js").Column<Actor> | false)[]} */
  const columns = [
    {
      title: "Name",
      width: "3fr",
      cell: (it) => actorLink(view, it.metadata),
      order: (it) => it.metadata.name,
    },
    !view.atespace && {
      title: "Atespace",
      width: "2fr",
      cell: (it) => it.metadata.atespace,
      order: (it) => it.metadata.atespace,
    },
    {
      title: "Tier",
      width: "116px",
      cell: (it) => tierBadge(it.status),
      order: (it) => ORDER.indexOf(standing(it.status)),
    },
    {
      title: "Template",
      width: "2fr",
      cell: (it) => it.actorTemplate?.name,
      order: (it) => it.actorTemplate?.name ?? "",
    },
    { title: "Labels", width: "4fr", cell: (it) => tags(it.labels) },
    {
      title: "Memory",
      width: "92px",
      numeric: true,
      cell: (it) => memory(it) > 0 && bytes(memory(it)),
      order: memory,
    },
    {
      title: "Last wake",
      width: "164px",
      numeric: true,
      cell: (it) =>
        it.status.lastWake && [h("span", "quiet", `${word(it.status.lastWake.tier)} `), duration(wake(it))],
      order: wake,
    },
    {
      title: "Age",
      width: "64px",
      numeric: true,
      cell: (it) => age(it.metadata.createTime),
      order: (it) => -Date.parse(it.metadata.createTime),
    },
  ];
  return new Table("Actors", columns, (actor) => actor.metadata.uid);
}
