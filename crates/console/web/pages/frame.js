// What surrounds every page: the atespace, the navigation and the user.

import { signOut } from "../lib/api.js";
import { button, fill, h, options } from "../lib/dom.js";
import { banner } from "../lib/live.js";
import { href } from "../lib/routes.js";

export const brand = () => h("div", "brand", h("img", { src: "/icon.svg", alt: "" }), "Hibernal");

export class Frame {
  #chooser = h("select", { ariaLabel: "Atespace" });
  #navigation = h("nav");
  #user = h("div", "user");
  #main = h("main");
  #sections;
  #atespace = "";

  /** @param {string[]} sections */
  constructor(sections) {
    this.#sections = sections;
    const foot = h("footer", {}, this.#user, button("Sign out", signOut));
    const side = h("aside", "side", brand(), this.#chooser, this.#navigation, foot);
    this.element = h("div", "frame", side, h("div", "stage", banner, this.#main));
  }

  /** @type {(caller: Caller, atespaces: string[]) => void} */
  setCaller(caller, atespaces) {
    const name = caller.user ?? "Installation token";
    const role = caller.globalRole && h("small", {}, `Global ${caller.globalRole}`);
    fill(this.#user, h("span", { title: name }, name), role);
    fill(this.#chooser, caller.globalRole && new Option("All atespaces", ""), ...options(atespaces));
    if (this.#chooser.value !== this.#atespace) this.#chooser.value = this.#atespace;
  }

  /** @type {(section: string, atespace: string, content: HTMLElement) => void} */
  show(section, atespace, content) {
    this.#chooser.value = this.#atespace = atespace;
    this.#chooser.onchange = () => (location.hash = href(section, { atespace: this.#chooser.value }));
    const link = (/** @type {string} */ name) =>
      h("a", { href: href(name, { atespace }), ariaCurrent: name === section ? "page" : null }, name);
    fill(this.#navigation, ...this.#sections.map(link));
    this.#main.replaceChildren(content);
  }
}
