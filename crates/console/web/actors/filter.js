// What the search box understands. An actor must match every word.

import { word } from "../lib/format.js";
import { standing } from "../lib/tiers.js";

/** @type {(text: string) => (actor: Actor) => boolean} */
export function parseFilter(text) {
  const tests = text.split(/\s+/).filter(Boolean).map(parseWord);
  return (actor) => tests.every((test) => test(actor));
}

/** @type {(text: string) => (actor: Actor) => boolean} */
function parseWord(text) {
  const [, key, sign, value] = /^([^:=]+)([:=])(.*)$/.exec(text) ?? [];
  if (sign === "=") {
    return ({ labels = {} }) => Object.hasOwn(labels, key) && (value === "" || labels[key] === value);
  }
  const wanted = (value ?? "").toLowerCase();
  if (key === "state")
    return ({ status }) => [word(status.state), standing(status)].some((it) => it.startsWith(wanted));
  if (key === "template") return ({ actorTemplate }) => Boolean(actorTemplate?.name.includes(wanted));
  const part = text.toLowerCase();
  return ({ metadata }) => metadata.name.includes(part);
}
