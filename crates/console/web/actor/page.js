// One actor: its buttons, its facts, and a tab for each thing that it keeps.

import { call, hasCode, listUsage, mayEdit } from "../lib/api.js";
import { button, empty, fill, h } from "../lib/dom.js";
import { path } from "../lib/format.js";
import { every } from "../lib/live.js";
import { actorHref, href, remember } from "../lib/routes.js";
import { tierBadge } from "../lib/tiers.js";
import { terminalPane } from "../terminal/pane.js";
import { actions } from "./actions.js";
import { facts, troubles } from "./facts.js";
import { egressPane, logsPane, timelinePane } from "./logs.js";
import { snapshotsPane } from "./snapshots.js";

const PANES = {
  timeline: timelinePane,
  logs: logsPane,
  snapshots: snapshotsPane,
  egress: egressPane,
  terminal: terminalPane,
};

/** An actor as its page last read it. */
export class Subject extends EventTarget {
  /** Unset until it is read, and if the caller may not. @type {Template | undefined} */
  template;
  /** @type {Usage | undefined} */
  usage;
  #gone = new AbortController();

  /**
   * @param {View} view
   * @param {Ref} ref
   * @param {Actor} actor
   */
  constructor(view, ref, actor) {
    super();
    this.view = view;
    this.ref = ref;
    this.actor = actor;
    this.mayEdit = mayEdit(view.caller, ref.atespace);
    this.signal = AbortSignal.any([view.signal, this.#gone.signal]);
  }

  /** Calls it now, and at each change. @param {() => void} draw */
  watch(draw) {
    this.addEventListener("change", draw);
    draw();
  }

  /** @param {Partial<Pick<Subject, "actor" | "template" | "usage">>} news */
  update(news) {
    Object.assign(this, news);
    this.dispatchEvent(new Event("change"));
  }

  /** Makes a call about it, and reads it again. @type {(method: string, request?: object) => Promise<any>} */
  async act(method, request) {
    const reply = await call(method, { actor: this.ref, ...request });
    this.update({ actor: await call("GetActor", { actor: this.ref }) });
    return reply;
  }

  forget() {
    this.#gone.abort();
  }
}

/** @type {(view: View, ref: Ref, tab?: string) => HTMLElement} */
export function actorPage(view, ref, tab = "") {
  const page = h("div", "page", empty("Loading…"));
  /** @type {Subject | undefined} */
  let subject;
  every(view.signal, 1000, async () => {
    const before = subject?.actor;
    const actor = await call("GetActor", { actor: ref }).catch((error) => {
      if (!hasCode(error, "NotFound", "InvalidArgument", "PermissionDenied")) throw error;
      const title = hasCode(error, "PermissionDenied")
        ? `You may not see ${path(ref)}`
        : `There is no actor ${path(ref)}`;
      fill(
        page,
        empty(title, h("a", { href: href("actors", { atespace: view.atespace }) }, "Back to the actors")),
      );
    });
    if (subject && subject.actor.metadata.uid === actor?.metadata.uid) {
      // A button may have read it meanwhile.
      if (subject.actor === before) subject.update({ actor });
      return;
    }
    subject?.forget();
    subject = actor && new Subject(view, ref, actor);
    if (subject) page.replaceChildren(...layOut(subject, tab));
  });
  return page;
}

/** @type {(subject: Subject, tab: string) => HTMLElement[]} */
function layOut(subject, tab) {
  const { ref, signal } = subject;
  every(signal, 2000, async () => {
    const isRunning = subject.actor.status.state === "ACTOR_STATE_RUNNING";
    subject.update({ usage: isRunning ? (await listUsage(ref.atespace, ref.name))[0] : undefined });
  });
  call("GetActorTemplate", { actorTemplate: subject.actor.actorTemplate }, ["containers"]).then(
    (template) => subject.update({ template }),
    () => {},
  );

  const [state, notices, list] = [h("span", "state"), h("div", "notices"), h("dl", "card facts")];
  subject.watch(() => {
    fill(state, tierBadge(subject.actor.status));
    fill(notices, ...troubles(subject.actor.status));
    fill(list, ...facts(subject));
  });
  const parent = h("a", { href: href("actors", { atespace: ref.atespace }) }, ref.atespace);
  const title = h("h1", {}, parent, h("span", "quiet", " / "), ref.name);
  const head = h("header", "heading", title, state, subject.mayEdit && actions(subject));
  return [head, notices, h("div", "actor", tabs(subject, tab), list)];
}

/** A pane is made when it is first shown, and then kept. @type {(subject: Subject, first: string) => HTMLElement} */
function tabs(subject, first) {
  const names = /** @type {(keyof typeof PANES)[]} */ (Object.keys(PANES)).filter(
    (name) => name !== "terminal" || subject.mayEdit,
  );
  const panels = names.map((name) => h("div", { className: "pane", role: "tabpanel", ariaLabel: name }));
  const buttons = names.map((name, index) =>
    Object.assign(
      button(name, () => choose(index), "plain"),
      { role: "tab" },
    ),
  );
  let chosen = Math.max(
    0,
    names.findIndex((name) => name === first),
  );

  function show() {
    buttons.forEach((it, index) => {
      it.ariaSelected = String(index === chosen);
      it.tabIndex = index === chosen ? 0 : -1;
      panels[index].hidden = index !== chosen;
    });
    if (!panels[chosen].firstChild) panels[chosen].append(...PANES[names[chosen]](subject));
  }
  /** @param {number} index */
  function choose(index) {
    chosen = (index + names.length) % names.length;
    buttons[chosen].focus();
    remember(actorHref(subject.view, subject.ref, names[chosen]));
    show();
  }

  const list = h("div", { className: "tabs", role: "tablist" }, ...buttons);
  list.onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") choose(chosen + (key === "ArrowLeft" ? -1 : 1));
  };
  show();
  return h("section", "card tabbed", list, ...panels);
}
