// Workers, the chosen atespace's quota, and the memory that running actors use.

import { call, list, listUsage } from "../lib/api.js";
import { empty, fill, h, heading, meter } from "../lib/dom.js";
import { bytes, cores, count, duration, milliseconds, path, word } from "../lib/format.js";
import { every } from "../lib/live.js";
import { actorLink } from "../lib/routes.js";
import { Table } from "../lib/table.js";
import { badge } from "../lib/tiers.js";

/** @type {(usage: Usage) => number} */
const memory = (usage) => Number(usage.memoryBytes ?? 0);

/** @param {View} view */
export function workersPage(view) {
  const { atespace, caller } = view;
  const [cards, total, table] = [h("div", "cards"), h("span", "total"), usageTable(view)];
  every(view.signal, 2000, async () => {
    const [workers, quota, usage] = await Promise.all([
      caller.globalRole ? list("ListWorkers", "workers", {}, ["metadata", "status"]) : [],
      atespace && call("GetQuota", { atespace: { name: atespace } }),
      listUsage(atespace),
    ]);
    const hint = !caller.globalRole && h("p", "quiet", "Seeing workers takes a global role.");
    fill(cards, ...workers.map(workerCard), quota && quotaCard(atespace, quota), hint);
    fill(
      total,
      `${bytes(usage.reduce((sum, it) => sum + memory(it), 0))} in ${count(usage.length)} running or frozen`,
    );
    table.show(
      usage.sort((a, b) => memory(b) - memory(a)),
      empty("Nothing is running"),
    );
  });
  return h(
    "div",
    "page",
    heading("Workers"),
    cards,
    h("header", "heading", h("h2", {}, "Memory in use"), total),
    table.element,
  );
}

/** @type {(label: string, format: typeof count, used?: string | number, most?: string | number) => HTMLElement} */
function gauge(label, format, used, most) {
  const isOver = Number(used ?? 0) > Number(most ?? Infinity);
  const figure = h(
    "div",
    {},
    h("b", {}, format(used)),
    h("span", "quiet", most ? ` of ${format(most)}` : ", no limit", isOver && ", overcommitted"),
  );
  return h("div", "gauge", h("small", {}, label), figure, meter(Number(used ?? 0), Number(most ?? 0)));
}

/** @type {(title: Child[], ...gauges: HTMLElement[]) => HTMLElement} */
const card = (title, ...gauges) => h("section", "card", h("h2", {}, ...title), h("div", "gauges", ...gauges));

/** @param {WorkerRecord} worker */
function workerCard({ metadata, status: { state, allocated, capacity } }) {
  return card(
    [metadata.name, badge(word(state) === "active" ? "good" : "changing", word(state))],
    gauge("Actors", count, allocated?.actors, capacity?.actors),
    gauge("Memory allocated", bytes, allocated?.memoryBytes, capacity?.memoryBytes),
    gauge("CPU allocated", cores, allocated?.cpuMillicores, capacity?.cpuMillicores),
  );
}

/** @type {(atespace: string, quota: Partial<Record<"used" | "limit", Record<string, string>>>) => HTMLElement} */
function quotaCard(atespace, { used, limit }) {
  return card(
    [`Quota of ${atespace}`],
    gauge("Actors", count, used?.actors, limit?.actors),
    gauge("Memory allocated", bytes, used?.memoryBytes, limit?.memoryBytes),
    gauge("Stored", bytes, used?.storedBytes, limit?.storedBytes),
  );
}

/** @type {(view: View) => Table<Usage>} */
function usageTable(view) {
  /** @type {(title: string, format: (value: number) => string, order: (usage: Usage) => number) => import("../lib/table.js").Column<Usage>} */
  const figure = (title, format, order) => ({
    title,
    width: "110px",
    numeric: true,
    cell: (it) => format(order(it)),
    order,
  });
  const limit = (/** @type {Usage} */ usage) => Number(usage.limits?.memoryBytes ?? 0);
  /** @type {(import("../lib/table.js").Column<Usage> | false)[]} */
  const columns = [
    { title: "Actor", width: "3fr", cell: (it) => actorLink(view, it.actor), order: (it) => it.actor.name },
    !view.atespace && {
      title: "Atespace",
      width: "2fr",
      cell: (it) => it.actor.atespace,
      order: (it) => it.actor.atespace,
    },
    figure("Memory", bytes, memory),
    { title: "", width: "2fr", cell: (it) => meter(memory(it), limit(it)) },
    figure("Limit", bytes, limit),
    figure("File cache", bytes, (it) => Number(it.cacheBytes ?? 0)),
    figure("Disk", bytes, (it) => Number(it.diskBytes ?? 0)),
    figure("CPU time", duration, (it) => milliseconds(it.cpuTime)),
  ];
  return new Table("Memory in use", columns, (usage) => path(usage.actor));
}
