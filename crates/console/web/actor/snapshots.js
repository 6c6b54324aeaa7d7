// The snapshots that an actor keeps, newest first.

import { ask } from "../lib/dialog.js";
import { button, empty, h } from "../lib/dom.js";
import { bytes, moment, word } from "../lib/format.js";
import { Table } from "../lib/table.js";
import { badge } from "../lib/tiers.js";

/** @type {Record<string, string>} */
const KEEPS = { memory: "Memory and files", rootfs: "Files", volumes: "Volumes" };

/** @param {import("./page.js").Subject} subject */
export function snapshotsPane(subject) {
  /** @param {Snapshot} snapshot */
  function rollBack({ generation }) {
    const body = [
      h("p", {}, "That snapshot becomes its newest, and it is suspended. What is in no snapshot is lost."),
    ];
    const submit = () => subject.act("RollBackActor", { generation });
    ask({ title: `Roll back to generation ${generation}?`, body, verb: "Roll back", destroys: true, submit });
  }
  /** @type {(import("../lib/table.js").Column<Snapshot> | false)[]} */
  const columns = [
    { title: "Generation", width: "100px", cell: (it) => String(it.generation) },
    { title: "Taken", width: "172px", cell: (it) => it.createTime && moment(it.createTime) },
    { title: "Keeps", width: "3fr", cell: (it) => KEEPS[word(it.fidelity)] },
    { title: "Storage", width: "2fr", cell: storage },
    { title: "Added", width: "2fr", numeric: true, cell: (it) => bytes(it.newBytes) },
    subject.mayEdit && {
      title: "",
      width: "110px",
      numeric: true,
      cell: (it) => button("Roll back", () => rollBack(it)),
    },
  ];
  const table = new Table("Snapshots", columns, (it) => String(it.generation));
  const none = () => empty("No snapshots yet", "A suspend or a checkpoint takes one.");
  subject.watch(() => table.show(subject.actor.status.snapshots?.toReversed() ?? [], none()));
  return [table.element];
}

/** @param {Snapshot} snapshot */
function storage({ owner, durableSnapshot }) {
  if (word(owner) === "tag")
    return badge("remote", "shared", "It belongs to a tag, or to the actor that this was forked from");
  return word(durableSnapshot?.state) === "completed"
    ? badge("good", "stored")
    : badge("changing", "uploading");
}
