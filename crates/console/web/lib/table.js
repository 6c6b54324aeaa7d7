// A sortable table of any length. Only the rows in sight are in the document.

import { button, fill, h } from "./dom.js";

/** As in base.css. */
const ROW_HEIGHT = 34;
const SPARE_ROWS = 6;
const COLLATOR = new Intl.Collator("en", { numeric: true });

/**
 * @template Item
 * @typedef {object} Column
 * @property {string} title
 * @property {string} width A track of a CSS grid.
 * @property {(item: Item) => Child | Child[]} cell
 * @property {(item: Item) => string | number} [order]
 * @property {boolean} [numeric]
 */

/** @template Item */
export class Table {
  /** @type {Item[]} */
  #items = [];
  /** @type {Map<string, HTMLElement>} */
  #rows = new Map();
  /** @type {Column<Item> | undefined} */
  #sortedBy;
  #direction = 1;
  #header = h("div", { className: "row head", role: "row" });
  #body = h("div", { className: "rows", role: "rowgroup" });
  #notice = h("div");
  #columns;
  #key;
  /** @type {Item[]} */
  inSight = [];

  /**
   * @param {string} label
   * @param {(Column<Item> | false)[]} columns The first holds the link that a click on its row follows.
   * @param {(item: Item) => string} key
   */
  constructor(label, columns, key) {
    this.#columns = columns.filter((column) => column !== false);
    this.#key = key;
    this.grid = h("div", { role: "table", ariaLabel: label }, this.#header, this.#body);
    this.element = h("div", "table", this.grid, this.#notice);
    this.element.style.setProperty("--columns", this.#columns.map((column) => column.width).join(" "));
    this.element.onscroll = () => this.#draw();
    this.#body.onkeydown = (event) => this.#moveFocus(event);
    new ResizeObserver(() => requestAnimationFrame(() => this.#draw())).observe(this.element);
    this.#header.append(...this.#columns.map((column) => this.#headerCell(column)));
  }

  /**
   * @param {Item[]} items In the order to use until a column is chosen.
   * @param {Child} whenEmpty
   */
  show(items, whenEmpty) {
    this.#items = items;
    fill(this.#notice, items.length === 0 && whenEmpty);
    this.#sort();
  }

  /** @param {number} index */
  focusRow(index) {
    const item = this.#items[index];
    if (!item) return;
    const [top, room] = [index * ROW_HEIGHT, this.element.clientHeight - 2 * ROW_HEIGHT];
    this.element.scrollTop = Math.min(top, Math.max(this.element.scrollTop, top - room));
    this.#draw();
    linkOf(this.#rows.get(this.#key(item)))?.focus({ preventScroll: true });
  }

  /** @param {Column<Item>} column */
  #headerCell(column) {
    const choose = () => {
      this.#direction = this.#sortedBy === column ? -this.#direction : column.numeric ? -1 : 1;
      this.#sortedBy = column;
      for (const other of this.#header.children) other.ariaSort = null;
      cell.ariaSort = this.#direction > 0 ? "ascending" : "descending";
      this.#sort();
    };
    const title = column.order ? button(column.title, choose, "plain") : column.title;
    const cell = h("div", { role: "columnheader", className: column.numeric ? "numeric" : "" }, title);
    return cell;
  }

  #sort() {
    const order = this.#sortedBy?.order;
    if (order) {
      const ranked = this.#items.map((item) => ({ item, rank: order(item) }));
      this.#items = ranked.sort((a, b) => this.#direction * compare(a.rank, b.rank)).map(({ item }) => item);
    }
    this.#draw();
  }

  #draw() {
    this.grid.ariaRowCount = String(this.#items.length + 1);
    this.#body.style.height = `${this.#items.length * ROW_HEIGHT}px`;
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    this.inSight = this.#items.slice(first, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS);

    const old = this.#rows;
    this.#rows = new Map(this.inSight.map(this.#key).map((key) => [key, old.get(key) ?? newRow()]));
    for (const [key, row] of old) if (!this.#rows.has(key)) row.remove();
    [...this.#rows.values()].forEach((row, place) => {
      row.ariaRowIndex = String(first + place + 2);
      row.style.top = `${(first + place) * ROW_HEIGHT}px`;
      fill(row, ...this.#columns.map((column) => cellOf(column, this.inSight[place])));
      if (this.#body.children[place] !== row)
        this.#body.insertBefore(row, this.#body.children[place] ?? null);
    });
  }

  /** @param {KeyboardEvent} event */
  #moveFocus(event) {
    const here = Number(/** @type {Element} */ (event.target).closest(".row")?.ariaRowIndex) - 2;
    const page = Math.floor(this.element.clientHeight / ROW_HEIGHT) - 2;
    const steps = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      End: Infinity,
      Home: -Infinity,
    };
    const step = steps[/** @type {keyof typeof steps} */ (event.key)];
    if (step === undefined) return;
    event.preventDefault();
    this.focusRow(Math.max(0, Math.min(this.#items.length - 1, here + step)));
  }
}

/** Numbers within text count as numbers. @type {(a: string | number, b: string | number) => number} */
export const compare = (a, b) => (typeof a === "string" ? COLLATOR.compare(a, String(b)) : a - Number(b));

/** @type {(row?: HTMLElement) => HTMLElement | null | undefined} */
const linkOf = (row) => row?.firstElementChild?.querySelector("a, button");

function newRow() {
  const row = h("div", { className: "row", role: "row" });
  row.onclick = (event) => {
    const isOnControl = /** @type {Element} */ (event.target).closest("a, button");
    if (!isOnControl && getSelection()?.isCollapsed) linkOf(row)?.click();
  };
  return row;
}

/** @type {<Item>(column: Column<Item>, item: Item) => HTMLElement} */
const cellOf = (column, item) =>
  h("div", { role: "cell", className: column.numeric ? "numeric" : "" }, ...[column.cell(item)].flat());
