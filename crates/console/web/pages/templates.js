// Templates, and how their golden builds stand.

import { launchButton } from "../actors/launch.js";
import { call, explain, list } from "../lib/api.js";
import { showDialog } from "../lib/dialog.js";
import { button, empty, fill, h, heading, searchBox } from "../lib/dom.js";
import { age, bytes, cores, count, path, reference, word } from "../lib/format.js";
import { every } from "../lib/live.js";
import { Table } from "../lib/table.js";
import { badge } from "../lib/tiers.js";

const FIELDS = ["metadata", "containers.image", "resources", "snapshotConfig", "status"];

/** @param {View} view */
export function templatesPage(view) {
  /** @type {Template[] | undefined} */
  let templates;
  const [table, total, search] = [templateTable(view), h("span", "total"), searchBox("Filter by name", draw)];
  search.value = view.query.get("q") ?? "";

  function draw() {
    if (!templates) return table.show([], empty("Loading…"));
    const shown = templates.filter((it) => it.metadata.name.includes(search.value.trim().toLowerCase()));
    const hint = ["Run ", h("code", {}, "hibernal create actor-template -f FILE"), " to make one."];
    fill(total, count(shown.length));
    table.show(
      shown,
      templates.length > 0 ? empty("No template matches") : empty("No templates yet", ...hint),
    );
  }

  every(view.signal, 1500, async () => {
    templates = await list("ListActorTemplates", "actorTemplates", { atespace: view.atespace }, FIELDS);
    draw();
  });
  draw();
  return h("div", "page", heading("Templates", total, search), table.element);
}

/** @type {(view: View) => Table<Template>} */
function templateTable(view) {
  /** @type {(import("../lib/table.js").Column<Template> | false)[]} */
  const columns = [
    {
      title: "Name",
      width: "2fr",
      cell: ({ metadata }) => button(metadata.name, () => showManifest(reference(metadata)), "plain name"),
      order: (it) => it.metadata.name,
    },
    !view.atespace && {
      title: "Atespace",
      width: "1.5fr",
      cell: (it) => it.metadata.atespace,
      order: (it) => it.metadata.atespace,
    },
    { title: "Golden snapshot", width: "4fr", cell: golden },
    {
      title: "Images",
      width: "3fr",
      cell: (it) => it.containers.map(({ image }) => image.split("@")[0]).join(", "),
    },
    {
      title: "Limits",
      width: "140px",
      cell: ({ resources }) =>
        `${cores(resources?.limits?.cpuMillicores)}, ${bytes(resources?.limits?.memoryBytes)}`,
    },
    { title: "Age", width: "64px", numeric: true, cell: (it) => age(it.metadata.createTime) },
    { title: "", width: "96px", numeric: true, cell: (it) => launchButton(view, reference(it.metadata)) },
  ];
  return new Table("Templates", columns, (template) => template.metadata.uid);
}

/** @type {(template: Template) => Child[]} */
function golden({ status, snapshotConfig }) {
  const { goldenTag, errorMessage, progress } = status?.goldenSnapshotStatus ?? {};
  const detail = (text = "") => h("span", { className: "quiet", title: text }, ` ${text}`);
  if (errorMessage) return [badge("crashed", "failed"), detail(errorMessage)];
  if (goldenTag) return [badge("good", "ready")];
  if (word(snapshotConfig?.goldenSnapshotConfig?.mode) === "disabled")
    return [badge("new", "none"), detail("actors boot cold")];
  const done = progress?.totalBytes ? `, ${bytes(progress.doneBytes)} of ${bytes(progress.totalBytes)}` : "";
  return [badge("changing", "building"), detail((progress?.phase ?? "") + done)];
}

/** @param {Ref} actorTemplate */
async function showManifest(actorTemplate) {
  let [text, problem] = ["", ""];
  try {
    /** @type {Template} */
    const template = await call("GetActorTemplate", { actorTemplate });
    text = JSON.stringify(template, null, 2);
    problem = template.status?.goldenSnapshotStatus?.errorMessage ?? "";
  } catch (error) {
    problem = explain(error);
  }
  const content = (/** @type {() => void} */ close) => [
    problem && h("div", "notice", problem),
    text && h("pre", { tabIndex: 0 }, text),
    h("footer", {}, button("Close", close)),
  ];
  showDialog(path(actorTemplate), content, "broad");
}
