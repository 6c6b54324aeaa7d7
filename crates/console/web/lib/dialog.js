// Forms and dialogs.

import { explain } from "./api.js";
import { button, fill, h } from "./dom.js";

/** @type {(label: string, control: HTMLElement, hint?: string) => HTMLElement} */
export const field = (label, control, hint) =>
  h("div", "field", h("label", {}, h("span", {}, label), control), hint && h("small", {}, hint));

/** @type {(properties?: Partial<HTMLInputElement>) => HTMLInputElement} */
export const input = (properties) => h("input", { spellcheck: false, autocomplete: "off", ...properties });

/**
 * A form that is busy while `submit` runs, and shows why it failed.
 * @param {Child[]} body
 * @param {HTMLButtonElement[]} buttons The last submits.
 * @param {() => Promise<unknown>} submit
 * @param {string} [firstProblem]
 */
export function form(body, buttons, submit, firstProblem) {
  const problem = h("p", { className: "problem", role: "alert" }, firstProblem);
  const element = h("form", {}, ...body, problem, h("footer", {}, ...buttons));
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    fill(problem);
    await submit().catch((error) => fill(problem, explain(error)));
    element.ariaBusy = null;
  };
  return element;
}

/** @type {(title: string, content: (close: () => void) => Child[], className?: string) => void} */
export function showDialog(title, content, className = "") {
  const dialog = h("dialog", { className, ariaLabel: title, onclose: () => dialog.remove() });
  fill(dialog, h("h2", {}, title), ...content(() => dialog.close()));
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Cancel comes first, so it has the focus unless there is a field.
 * @param {{title: string, body: Child[], verb: string, destroys?: boolean, submit: () => Promise<unknown>}} question
 */
export function ask({ title, body, verb, destroys, submit }) {
  showDialog(title, (close) => {
    const buttons = [button("Cancel", close), h("button", destroys ? "primary danger" : "primary", verb)];
    return [form(body, buttons, () => submit().then(close))];
  });
}
