// Launching an actor from a template or an image.

import { call, list, mayEdit } from "../lib/api.js";
import { ask, field, input } from "../lib/dialog.js";
import { button, fill, h, options } from "../lib/dom.js";
import { actorHref } from "../lib/routes.js";

/** @type {(view: View, template?: Ref) => Child} */
export function launchButton(view, template) {
  const editable = () => view.atespaces.filter((atespace) => mayEdit(view.caller, atespace));
  return (
    editable().length > 0 &&
    button("Launch", () => launch(view, editable(), template), template ? "" : "primary")
  );
}

/** @type {(view: View, atespaces: string[], from?: Ref) => void} */
function launch(view, atespaces, from) {
  const atespace = h("select", {}, ...options(atespaces, from?.atespace ?? view.atespace));
  const template = h("select", { required: true });
  const image = input({ placeholder: "python:3.13-slim" });
  const imageField = field("Image", image, "Only the guest runs in it, for commands and files.");
  const [name, labels] = [
    input({ placeholder: "Chosen by the server" }),
    input({ placeholder: "team=search env=dev" }),
  ];
  // No template can be called this.
  const AN_IMAGE = "An image…";

  const showSource = () => (imageField.hidden = !(image.required = template.value === AN_IMAGE));
  async function offerTemplates() {
    const request = { atespace: atespace.value };
    fill(template);
    const found = from
      ? [{ metadata: from }]
      : await list("ListActorTemplates", "actorTemplates", request, ["metadata.name"]).catch(() => []);
    if (request.atespace !== atespace.value) return;
    fill(template, ...options([...found.map((it) => it.metadata.name), AN_IMAGE]));
    showSource();
  }
  async function submit() {
    const metadata = { atespace: atespace.value, name: name.value.trim() };
    const actor = { metadata, labels: parseLabels(labels.value) };
    const actorTemplate = from ?? { atespace: atespace.value, name: template.value };
    const request = image.required
      ? { actor, image: { reference: image.value.trim() } }
      : { actor: { ...actor, actorTemplate } };
    const launched = await call("LaunchActor", request);
    if (!view.signal.aborted) location.hash = actorHref(view, launched.metadata);
  }

  atespace.onchange = offerTemplates;
  template.onchange = showSource;
  showSource();
  offerTemplates();
  const body = [
    field("Atespace", atespace),
    field("Template", template),
    imageField,
    field("Name", name),
    field("Labels", labels),
  ];
  ask({ title: "Launch an actor", body, verb: "Launch", submit });
}

/** @param {string} text */
function parseLabels(text) {
  const pairs = text
    .split(/[\s,]+/)
    .filter(Boolean)
    .map((pair) => pair.split("="));
  if (pairs.some((pair) => pair.length !== 2)) throw new Error("write each label as KEY=VALUE");
  return Object.fromEntries(pairs);
}
