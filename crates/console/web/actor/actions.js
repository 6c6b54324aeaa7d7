// The buttons of the lifecycle.

import { call, explain } from "../lib/api.js";
import { ask, field, input, showDialog } from "../lib/dialog.js";
import { button, h } from "../lib/dom.js";
import { word } from "../lib/format.js";
import { actorHref, href } from "../lib/routes.js";
import { standing } from "../lib/tiers.js";

/** @typedef {import("./page.js").Subject} Subject */

/** @param {Subject} subject */
export function actions(subject) {
  const status = () => subject.actor.status;
  const is = (/** @type {string[]} */ ...states) => states.includes(word(status().state));
  const isFrozen = () => standing(status()) === "frozen";
  /** @type {[string, () => boolean, () => unknown][]} */
  const all = [
    ["Resume", () => is("suspended") || isFrozen(), () => subject.act("ResumeActor")],
    ["Freeze", () => is("running") && !isFrozen(), () => subject.act("DemoteActor", { tier: "TIER_FROZEN" })],
    ["Suspend", () => is("running"), () => subject.act("SuspendActor")],
    ["Checkpoint", () => is("running"), () => subject.act("CheckpointActor")],
    ["Fork", () => is("running", "suspended"), () => fork(subject)],
    ["Open", () => is("running", "suspended"), () => openPort(subject)],
    ["Revert", () => is("running", "crashed"), () => revert(subject)],
    ["Delete", () => true, () => remove(subject)],
  ];
  const group = h("div", { className: "actions", role: "group", ariaLabel: "Lifecycle" });
  for (const [label, applies, run] of all) {
    // A button that is `disabled` would lose the keyboard's focus.
    const press = async () => {
      if (!applies() || group.ariaBusy) return;
      group.ariaBusy = "true";
      try {
        await run();
      } catch (error) {
        const problem = h("p", { className: "problem", role: "alert" }, explain(error));
        showDialog(`${label} failed`, (close) => [problem, h("footer", {}, button("Close", close))]);
      }
      group.ariaBusy = null;
    };
    const control = button(label, press, label === "Delete" ? "danger" : "");
    subject.watch(() => (control.ariaDisabled = String(!applies())));
    group.append(control);
  }
  return group;
}

/** @param {Subject} subject */
function fork(subject) {
  const { name } = subject.ref;
  const names = input({ required: true, value: `${name.slice(0, 57)}-${crypto.randomUUID().slice(0, 5)}` });
  const submit = async () => {
    const { actors } = await subject.act("ForkActor", { names: names.value.split(/[\s,]+/).filter(Boolean) });
    const { atespace } = subject.ref;
    location.hash =
      actors.length === 1 ? actorHref(subject.view, actors[0].metadata) : href("actors", { atespace });
  };
  const body = [field("Names", names, "Each becomes a suspended clone of the actor as it is now.")];
  ask({ title: `Fork ${name}`, body, verb: "Fork", submit });
}

/** @param {Subject} subject */
function openPort({ ref, template }) {
  const probes = template?.containers.flatMap((container) => Object.values(container.wakeupProbe ?? {}));
  const value = String(probes?.find((probe) => probe.port)?.port ?? 80);
  const port = input({ type: "number", min: "1", max: "65535", required: true, value });
  const submit = async () => {
    const { link } = await call("CreateActorLink", { actor: ref, port: port.valueAsNumber });
    open(link, "_blank", "noopener");
  };
  const body = [field("Port", port, "It opens on a host of its own, by a signed link that lasts an hour.")];
  ask({ title: `Open ${ref.name}`, body, verb: "Open", submit });
}

/** @param {Subject} subject */
function revert(subject) {
  const body = [h("p", {}, "All that it has done since its newest snapshot is lost, and it is suspended.")];
  const submit = () => subject.act("RevertActor");
  ask({ title: `Revert ${subject.ref.name}?`, body, verb: "Revert", destroys: true, submit });
}

/** @param {Subject} subject */
function remove({ ref, actor, view }) {
  const submit = async () => {
    await call("DeleteActor", { actor: ref, options: { uid: actor.metadata.uid } });
    location.hash = href("actors", { atespace: view.atespace });
  };
  const body = [h("p", {}, "Its memory, files, snapshots and logs are deleted. This cannot be undone.")];
  ask({ title: `Delete ${ref.name}?`, body, verb: "Delete", destroys: true, submit });
}
