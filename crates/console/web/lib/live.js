// Keeping a page up to date by short requests. A hidden tab makes none.

import { explain, hasCode, post, send } from "./api.js";
import { fill, h } from "./dom.js";

const RETRY_MS = 2000;

/** Why the page is not up to date, if it is not. */
export const banner = h("div", { className: "banner", role: "status" });
/** @type {Map<unknown, string>} */
const troubles = new Map();

/** @type {(source: unknown, trouble?: string) => void} */
function report(source, trouble) {
  if (trouble) troubles.set(source, trouble);
  else troubles.delete(source);
  const [first] = troubles.values();
  fill(banner, first && `Not up to date: ${first}. Trying again…`);
}

/** @type {(ms: number) => Promise<void>} */
async function pause(ms) {
  await new Promise((done) => setTimeout(done, ms));
  while (document.hidden) {
    await new Promise((done) => document.addEventListener("visibilitychange", done, { once: true }));
  }
}

/**
 * @param {AbortSignal} signal
 * @param {number} periodMs
 * @param {() => Promise<number | void>} step It may return a pause of its own.
 */
export async function every(signal, periodMs, step) {
  signal.addEventListener("abort", () => report(step));
  while (!signal.aborted) {
    let wait = RETRY_MS;
    try {
      wait = (await step()) ?? periodMs;
      report(step);
    } catch (error) {
      if (!signal.aborted) report(step, explain(error));
    }
    await pause(wait);
  }
}

/**
 * Follows one of the API's streams, and opens it again whenever it ends.
 * @param {AbortSignal} signal
 * @param {string} method
 * @param {object} reader
 * @param {(expired: boolean) => object} reader.request `expired` if the last one was out of range.
 * @param {string[]} [reader.fields]
 * @param {(messages: any[], isFirst: boolean) => void} reader.receive
 */
export function follow(signal, method, { request, fields, receive }) {
  let [feed, expired] = ["", false];
  const close = () => void (feed && send(`unfollow/${feed}`, undefined, { keepalive: true }).catch(() => {}));
  addEventListener("pagehide", close, { signal });
  signal.addEventListener("abort", close);
  every(signal, 500, async () => {
    const isFirst = !feed;
    try {
      if (isFirst) ({ feed } = await post(`follow/${method}`, { request: request(expired), fields }));
      if (signal.aborted) return close();
      const { messages, ended } = await post(`fetch/${feed}`);
      if (signal.aborted) return;
      expired = false;
      receive(messages, isFirst);
      if (ended) throw new EndOfStream();
      if (messages.length > 0) return 50;
    } catch (error) {
      // What a failed fetch held is lost, so this feed cannot go on.
      close();
      feed = "";
      expired ||= hasCode(error, "OutOfRange");
      if (!(error instanceof EndOfStream || hasCode(error, "Aborted", "OutOfRange"))) throw error;
    }
  });
}

class EndOfStream extends Error {}
