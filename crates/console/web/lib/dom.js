// Building elements. Strings only ever become text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties A string is its classes.
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...nodes(children));
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...Child} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children */
function nodes(children) {
  return children.flatMap((child) => (!child ? [] : [typeof child === "string" ? new Text(child) : child]));
}

/**
 * Replaces only the children that differ, so that a refresh keeps the focus and the selection.
 * @param {Element} parent
 * @param {...Child} children
 */
export function fill(parent, ...children) {
  const [old, wanted] = [[...parent.childNodes], nodes(children)];
  wanted.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(wanted.length)) node.remove();
}

/** @type {(label: string, onclick: () => void, className?: string) => HTMLButtonElement} */
export const button = (label, onclick, className = "") =>
  h("button", { type: "button", onclick, className }, label);

/** @type {(title: string, ...hint: Child[]) => HTMLElement} */
export const empty = (title, ...hint) => h("div", "empty", h("strong", {}, title), h("p", {}, ...hint));

/** @type {(title: string, ...beside: Child[]) => HTMLElement} */
export const heading = (title, ...beside) => h("header", "heading", h("h1", {}, title), ...beside);

/** @type {(placeholder: string, oninput: () => void) => HTMLInputElement} */
export const searchBox = (placeholder, oninput) =>
  h("input", { type: "search", placeholder, ariaLabel: "Filter", spellcheck: false, oninput });

/** @type {(values: string[], chosen?: string) => HTMLOptionElement[]} */
export const options = (values, chosen) =>
  values.map((it) => new Option(it, it, it === chosen, it === chosen));

/** @type {(pairs?: Record<string, string>) => HTMLElement[]} */
export const tags = (pairs = {}) =>
  Object.keys(pairs)
    .sort()
    .map((key) => h("span", "tag", `${key}=${pairs[key]}`));

/** @type {(part: number, whole: number) => HTMLElement} */
export function meter(part, whole) {
  const bar = h("span");
  bar.style.width = `${Math.min(100, (100 * part) / (whole || Infinity)).toFixed(1)}%`;
  return h("span", "meter", bar);
}
