// Where the user is: `#/PAGE/...?QUERY`.

import { h } from "./dom.js";

export function currentRoute() {
  const [, path = "", query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  return { parts: path.split("/").filter(Boolean), query: new URLSearchParams(query) };
}

/** @type {(path: string, query: Record<string, string>) => string} */
export function href(path, query) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${path}${text && "?"}${text}`;
}

/** Changes the address without leaving the page. @type {(address: string) => void} */
export const remember = (address) => history.replaceState(null, "", address);

/** @type {(view: View, actor: Ref, tab?: string) => string} */
export const actorHref = ({ atespace }, actor, tab) =>
  href(["actors", actor.atespace, actor.name, tab].filter(Boolean).join("/"), { atespace });

/** @type {(view: View, actor: Ref) => HTMLElement} */
export const actorLink = (view, actor) =>
  h("a", { className: "name", href: actorHref(view, actor) }, actor.name);
