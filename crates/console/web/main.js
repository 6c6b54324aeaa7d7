// Signs in, and shows the page that the address names.

import { actorPage } from "./actor/page.js";
import { actorsPage } from "./actors/page.js";
import { beginSession, call, explain, hasSession, list, onSessionChange } from "./lib/api.js";
import { empty, h } from "./lib/dom.js";
import { every } from "./lib/live.js";
import { currentRoute, remember } from "./lib/routes.js";
import { Frame } from "./pages/frame.js";
import { signInPage } from "./pages/sign-in.js";
import { templatesPage } from "./pages/templates.js";
import { wakesPage } from "./pages/wakes.js";
import { workersPage } from "./pages/workers.js";

const PAGES = { actors: actorsPage, templates: templatesPage, workers: workersPage, wakes: wakesPage };
const RIGHTS_PERIOD_MS = 5000;

let session = new AbortController();
let page = new AbortController();

async function start(problem = "") {
  session.abort();
  page.abort();
  const { signal } = (session = new AbortController());
  const code = /^#code=(\w+)$/.exec(location.hash)?.[1];
  if (code) {
    remember("#/actors");
    problem = await beginSession("redeem", code).then(() => "", explain);
  }
  if (!hasSession()) {
    document.title = "Sign in · Hibernal";
    document.body.replaceChildren(signInPage(problem, start));
    return document.querySelector("input")?.focus();
  }

  const frame = new Frame(Object.keys(PAGES));
  /** @type {Caller} */
  const caller = {};
  /** @type {string[]} */
  const atespaces = [];
  let isShown = false;
  document.body.replaceChildren(frame.element);
  await every(signal, RIGHTS_PERIOD_MS, async () => {
    const [who, visible] = await rights();
    if (signal.aborted) return;
    const hadNone = !caller.globalRole && atespaces.length === 0;
    Object.assign(caller, { globalRole: "", atespaceRoles: {} }, who);
    atespaces.splice(0, Infinity, ...visible);
    frame.setCaller(caller, atespaces);
    if (!isShown) addEventListener("hashchange", () => show(frame, caller, atespaces), { signal });
    if (!isShown || (hadNone && atespaces.length > 0)) show(frame, caller, atespaces);
    isShown = true;
  });
}

/** @returns {Promise<[Caller, string[]]>} */
async function rights() {
  /** @type {Caller} */
  const caller = await call("SignIn");
  const all = caller.globalRole && (await list("ListAtespaces", "atespaces", {}, ["metadata.name"]));
  return [caller, (all ? all.map((it) => it.metadata.name) : Object.keys(caller.atespaceRoles ?? {})).sort()];
}

/** @type {(frame: Frame, caller: Caller, atespaces: string[]) => void} */
function show(frame, caller, atespaces) {
  page.abort();
  page = new AbortController();
  document.querySelector("dialog")?.close();
  const { parts, query } = currentRoute();
  const [section = "actors", owner, name, tab] = parts;
  const atespace =
    query.get("atespace") ?? (caller.globalRole ? "" : (owner ?? caller.atespace ?? atespaces[0]));
  const view = { signal: page.signal, caller, atespaces, atespace, query };
  document.title = `${name ?? section.replace(/^./, (first) => first.toUpperCase())} · Hibernal`;

  let content = empty("There is no such page", h("a", { href: "#/actors" }, "Go to the actors"));
  if (atespace === undefined) {
    content = empty("You have no role in any atespace", "Ask an owner to add you to an access policy.");
  } else if (section === "actors" && name) {
    content = actorPage(view, { atespace: owner, name }, tab);
  } else if (Object.hasOwn(PAGES, section)) {
    content = PAGES[/** @type {keyof typeof PAGES} */ (section)](view);
  }
  frame.show(section, atespace ?? "", content);
}

onSessionChange(start);
// A link that is pasted into an open tab does not load it again.
addEventListener("hashchange", () => location.hash.startsWith("#code=") && start());
addEventListener("keydown", (event) => {
  const isTyping = /** @type {Element} */ (event.target).closest("input, textarea, select, dialog");
  /** @type {HTMLElement | null} */
  const search = document.querySelector("main input[type=search]:not([hidden] *)");
  if (event.key !== "/" || isTyping || !search) return;
  event.preventDefault();
  search.focus();
});
start();
