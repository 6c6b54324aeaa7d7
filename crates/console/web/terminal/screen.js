// Draws the rows that the server's emulator sends.

import { h } from "../lib/dom.js";

/** As in screen.rs. */
const SCROLLBACK_ROWS = 2000;

export class TerminalScreen {
  #history = h("div", "history");
  #rows = h("div", "live");
  #ruler = h("span", { className: "ruler", ariaHidden: "true" }, "0".repeat(100));
  #isAtEnd = true;

  /** @param {HTMLElement} keyboard It sits at the cursor, where an input method shows its window. */
  constructor(keyboard) {
    this.cursor = h("div", "cursor", keyboard);
    this.element = h(
      "div",
      "screen",
      this.#ruler,
      this.#history,
      h("div", "current", this.#rows, this.cursor),
    );
    this.element.onscroll = () => {
      this.#isAtEnd = this.element.scrollHeight - this.element.scrollTop - this.element.clientHeight < 8;
    };
  }

  /** Undefined while it is hidden. */
  get size() {
    const { width, height } = this.#ruler.getBoundingClientRect();
    if (width === 0) return undefined;
    const { clientWidth, clientHeight } = this.element;
    return { columns: Math.floor((100 * clientWidth) / width), rows: Math.floor(clientHeight / height) };
  }

  clear() {
    this.#history.replaceChildren();
    this.#rows.replaceChildren();
  }

  scrollToEnd() {
    this.element.scrollTop = this.element.scrollHeight;
  }

  /** @param {ScreenFrame} frame */
  draw({ height, rows, scrolled, cursor }) {
    this.#history.append(...scrolled.map(row));
    for (const old of [...this.#history.children].slice(0, -SCROLLBACK_ROWS)) old.remove();
    for (const extra of [...this.#rows.children].slice(height)) extra.remove();
    while (this.#rows.children.length < height) this.#rows.append(row([]));
    for (const [index, runs] of rows) this.#rows.children[index].replaceWith(row(runs));
    this.cursor.classList.toggle("shown", cursor !== null);
    if (cursor) this.cursor.style.translate = `${cursor[0]}ch ${cursor[1]}lh`;
  }

  /** Unless the user has scrolled back. It lays the page out, so call it once for many frames. */
  followOutput() {
    if (this.#isAtEnd) this.scrollToEnd();
  }
}

/** @type {(runs: Run[]) => HTMLElement} */
const row = (runs) => h("div", {}, ...runs.map(span));

/** @param {Run} run */
function span([text, styles, foreground, background]) {
  const element = h("span", styles.join(" "), text);
  if (foreground !== null) element.style.setProperty("--ink", colour(foreground));
  if (background !== null) element.style.setProperty("--paper", colour(background));
  return element;
}

/** Sixteen by name, then a cube of six levels, then greys. @param {number | string} value */
function colour(value) {
  if (typeof value === "string") return value;
  if (value < 16) return `var(--ansi-${value})`;
  const cube = [36, 6, 1]
    .map((place) => Math.floor((value - 16) / place) % 6)
    .map((level) => level && 55 + 40 * level);
  return `rgb(${(value < 232 ? cube : Array(3).fill(8 + 10 * (value - 232))).join(" ")})`;
}
