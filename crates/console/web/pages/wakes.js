// How long recent wakes took, by the tier that each started from.

import { call } from "../lib/api.js";
import { empty, fill, h, heading, svg } from "../lib/dom.js";
import { count, duration, milliseconds, moment, path, word } from "../lib/format.js";
import { every } from "../lib/live.js";
import { actorLink } from "../lib/routes.js";
import { Table } from "../lib/table.js";
import { badge } from "../lib/tiers.js";

/** @typedef {{actor: Ref, wake: Wake}} ActorWake */

const TIERS = {
  spare: "A ready copy of the golden",
  resident: "Still in memory",
  prepared: "Restored into a ready sandbox",
  unprepared: "Restored into a new sandbox",
  cold: "Booted from its image",
};

/** @type {(entry: ActorWake) => number} */
const took = ({ wake }) => milliseconds(wake.duration);

/** @param {View} view */
export function wakesPage(view) {
  const [plot, total, table] = [h("figure", "card plot"), h("span", "total"), wakeTable(view)];
  every(view.signal, 2000, async () => {
    /** @type {ActorWake[]} */
    const wakes = (await call("ListWakes", { atespace: view.atespace })).wakes ?? [];
    fill(total, `${count(wakes.length)} most recent`);
    fill(plot, ...(wakes.length > 0 ? strips(wakes) : []));
    table.show(
      wakes.toReversed(),
      empty("No wakes yet", "The server remembers the last 2,000 since it started."),
    );
  });
  return h("div", "page", heading("Wakes", total), plot, table.element);
}

/** A strip of dots for each tier, on one logarithmic axis. @param {ActorWake[]} wakes */
function strips(wakes) {
  const power = (/** @type {number} */ ms) => Math.log10(Math.max(ms, 0.01));
  const powers = wakes.map((it) => power(took(it)));
  const low = Math.floor(Math.min(...powers));
  const high = Math.floor(Math.max(...powers)) + 1;
  const x = (/** @type {number} */ ms) => `${((100 * (power(ms) - low)) / (high - low)).toFixed(2)}%`;
  const decades = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  /** @type {(ms: number, name: string, inset?: number) => SVGElement} */
  const rule = (ms, name, inset = 0) =>
    svg("line", { class: name, x1: x(ms), x2: x(ms), y1: `${inset}%`, y2: `${100 - inset}%` });
  const grid = () => [
    ...decades.slice(0, -1).flatMap((ms) => [2, 3, 4, 5, 6, 7, 8, 9].map((step) => rule(step * ms, "minor"))),
    ...decades.map((ms) => rule(ms, "major")),
  ];
  /** @param {ActorWake} entry */
  const dot = (entry) => {
    // Spread by the time of the wake, so that a dot keeps its place.
    const cy = `${22 + ((Date.parse(entry.wake.time) * 37) % 57)}%`;
    return svg(
      "circle",
      { cx: x(took(entry)), cy, r: 3.5 },
      svg("title", {}, `${path(entry.actor)}: ${duration(took(entry))}`),
    );
  };

  const labels = svg(
    "svg",
    { "aria-hidden": "true" },
    ...decades.map((ms) => svg("text", { x: x(ms), y: "60%" }, duration(ms))),
  );
  const axis = h(
    "div",
    "strip axis",
    h("span", {}, "Woken from"),
    labels,
    ...["Wakes", "p50", "p90", "p99"].map((it) => h("span", "numeric", it)),
  );
  const rows = Object.entries(TIERS).map(([tier, meaning]) => {
    const own = wakes.filter(({ wake }) => word(wake.tier) === tier);
    const times = own.map(took).sort((a, b) => a - b);
    const percentiles = [0.5, 0.9, 0.99].map((share) => times[Math.ceil(share * times.length) - 1]);
    const marks = svg(
      "svg",
      { "aria-hidden": "true" },
      ...grid(),
      ...own.map(dot),
      own.length > 0 && rule(percentiles[0], "median", 12),
    );
    const figures = [count(own.length), ...percentiles.map((ms) => (ms === undefined ? "–" : duration(ms)))];
    const name = h("div", {}, badge("", tier), h("small", {}, meaning));
    return h(
      "div",
      { className: `strip from-${tier}`, role: "group", ariaLabel: tier },
      name,
      marks,
      ...figures.map((it) => h("span", "numeric", it)),
    );
  });
  return [axis, ...rows];
}

/** @type {(view: View) => Table<ActorWake>} */
function wakeTable(view) {
  /** @type {(import("../lib/table.js").Column<ActorWake> | false)[]} */
  const columns = [
    { title: "Actor", width: "2fr", cell: (it) => actorLink(view, it.actor), order: (it) => it.actor.name },
    !view.atespace && {
      title: "Atespace",
      width: "1.5fr",
      cell: (it) => it.actor.atespace,
      order: (it) => it.actor.atespace,
    },
    {
      title: "From",
      width: "130px",
      cell: ({ wake }) => badge(`from-${word(wake.tier)}`, word(wake.tier)),
      order: (it) => it.wake.tier,
    },
    {
      title: "Why not faster",
      width: "4fr",
      cell: ({ wake }) => h("span", { title: wake.reason ?? "" }, wake.reason),
    },
    { title: "Took", width: "100px", numeric: true, cell: (it) => duration(took(it)), order: took },
    {
      title: "When",
      width: "180px",
      numeric: true,
      cell: ({ wake }) => moment(wake.time),
      order: ({ wake }) => Date.parse(wake.time),
    },
  ];
  return new Table("Wakes", columns, (it) => `${path(it.actor)} ${it.wake.time}`);
}
