// An actor's three logs, followed: its lifecycle, its containers' output and its egress.

import { empty, fill, h, searchBox } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { follow } from "../lib/live.js";
import { badge } from "../lib/tiers.js";

/** @typedef {import("./page.js").Subject} Subject */

const MOST_LINES = 2000;
const MOST_CHARACTERS = 4000;
// eslint-disable-next-line no-control-regex
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]|[\0-\x08\n-\x1f\x7f]/g;
const DECODER = new TextDecoder();

/** By an event's first word. @type {Map<string, string>} */
const TONES = new Map([
  ["woke", "running"],
  ["thawed", "running"],
  ["frozen", "frozen"],
  ["saved", "local"],
  ["suspended", "resident"],
  ["crashed:", "crashed"],
  ["could", "crashed"],
]);

/** @param {Subject} subject */
export function timelinePane(subject) {
  const none = empty("Nothing has happened yet", "Wakes, freezes, snapshots and crashes appear here.");
  return logPane(subject, "LIFECYCLE", none, (text) => [
    h("span", `event ${TONES.get(text.split(" ")[0]) ?? ""}`, text),
  ]);
}

/** @param {Subject} subject */
export function logsPane(subject) {
  return logPane(
    subject,
    "CONTAINERS",
    empty("No output yet", "What its containers print appears here."),
    (text, line) => [
      subject.template?.containers.length !== 1 && line.container && h("span", "quiet", line.container),
      h("span", "text", text),
    ],
  );
}

/** @param {Subject} subject */
export function egressPane(subject) {
  const none = empty(
    "No egress yet",
    "Each name, connection and request that it is allowed or refused appears here.",
  );
  return logPane(subject, "EGRESS", none, (text) => {
    const [verdict, ...rest] = text.split(" ");
    return [badge(verdict === "allow" ? "good" : "crashed", verdict), h("span", "text", rest.join(" "))];
  });
}

/** @type {(subject: Subject, source: string, none: HTMLElement, cells: (text: string, line: LogLine) => Child[]) => HTMLElement[]} */
function logPane({ ref, signal }, source, none, cells) {
  const lines = h("div", {
    className: `log ${source.toLowerCase()}`,
    role: "log",
    ariaLive: "off",
    tabIndex: 0,
  });
  const note = h("small");
  const search = searchBox("Filter lines", () => filter([...lines.querySelectorAll("div")]));
  let [isAtEnd, received] = [true, 0];
  lines.onscroll = () => (isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8);
  const stayAtEnd = () => isAtEnd && lines.scrollTo(0, lines.scrollHeight);
  new ResizeObserver(stayAtEnd).observe(lines);

  /** @param {HTMLElement[]} rows */
  function filter(rows) {
    const wanted = search.value.toLowerCase();
    for (const row of rows) row.hidden = !row.textContent?.toLowerCase().includes(wanted);
    stayAtEnd();
  }
  /** @type {(batches: {lines?: LogLine[]}[], isFirst: boolean) => void} */
  function receive(batches, isFirst) {
    if (isFirst) {
      lines.replaceChildren();
      received = 0;
    }
    const news = batches.flatMap((batch) => batch.lines ?? []);
    const rows = news
      .slice(-MOST_LINES)
      .map((line) => h("div", {}, h("time", {}, moment(line.time)), ...cells(textOf(line), line)));
    lines.append(...rows);
    for (const row of [...lines.children].slice(0, -MOST_LINES)) row.remove();
    received += news.length;
    none.hidden = received > 0;
    fill(note, received > MOST_LINES && "The last 2,000 lines. `hibernal logs` prints all that are kept.");
    if (rows.length > 0) filter(rows);
  }

  none.hidden = true;
  follow(signal, "StreamLogs", {
    request: () => ({ actor: ref, follow: true, tail: MOST_LINES + 1, source: `LOG_SOURCE_${source}` }),
    receive,
  });
  return [h("div", "tools", search, note), none, lines];
}

/** @param {LogLine} line */
function textOf({ text = "" }) {
  const plain = DECODER.decode(Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0))).replace(
    ESCAPES,
    "",
  );
  return plain.length > MOST_CHARACTERS ? `${plain.slice(0, MOST_CHARACTERS)}…` : plain;
}
