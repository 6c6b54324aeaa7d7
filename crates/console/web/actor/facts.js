// What an actor's record and its use say, in words.

import { h, meter, tags } from "../lib/dom.js";
import { age, bytes, duration, milliseconds, moment, word } from "../lib/format.js";
import { href } from "../lib/routes.js";

/** @param {import("./page.js").Subject} subject */
export function facts({ actor, usage }) {
  const { metadata, status, actorTemplate: template } = actor;
  const { lastWake: wake, completion } = status;
  const limit = usage?.limits?.memoryBytes;
  /** @type {[string, Child | Child[]][]} */
  const all = [
    ["State", word(status.state)],
    [
      "Template",
      template &&
        h("a", { href: href("templates", { atespace: template.atespace, q: template.name }) }, template.name),
    ],
    [
      "Memory",
      usage && [
        `${bytes(usage.memoryBytes)} of ${bytes(limit)}`,
        meter(Number(usage.memoryBytes), Number(limit)),
      ],
    ],
    ["CPU time", usage && duration(milliseconds(usage.cpuTime))],
    ["Disk", usage && bytes(usage.diskBytes)],
    [
      "Last wake",
      wake && [
        `${duration(milliseconds(wake.duration))}, ${word(wake.tier)}, ${age(wake.time)} ago`,
        wake.reason && h("small", {}, wake.reason),
      ],
    ],
    ["Completed", completion && `with code ${completion.exitCode ?? 0}, ${age(completion.time)} ago`],
    ["Holds", status.holds?.map((hold) => h("div", {}, `${hold.name} until ${moment(hold.expireTime)}`))],
    ["Recoveries", status.recoveries?.toString()],
    ["Worker", status.workerAssignment?.worker?.name],
    ["Labels", actor.labels && tags(actor.labels)],
    ["Parameters", actor.parameters && tags(actor.parameters)],
    ["Created", moment(metadata.createTime)],
    ["UID", h("code", {}, metadata.uid)],
  ];
  return all.flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, ...[value].flat())] : []));
}

/** @param {ActorStatus} status */
export function troubles({ crash, uploadError }) {
  const lines = crash?.lastLogLines?.map((line) => line.trimEnd()).join("\n");
  return [
    crash && h("div", "notice", h("strong", {}, "Crashed: "), crash.message, lines && h("pre", {}, lines)),
    uploadError && h("div", "notice", h("strong", {}, "Its snapshot is not in storage yet: "), uploadError),
  ];
}
