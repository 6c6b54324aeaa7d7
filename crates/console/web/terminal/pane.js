// A shell in the actor. It lasts as long as the response that carries its screen.

import { explain, send } from "../lib/api.js";
import { button, fill, h, options } from "../lib/dom.js";
import { encodeKey, encodePaste } from "./keys.js";
import { TerminalScreen } from "./screen.js";

/** In UTF-16 units, well within what the server takes at once. */
const PIECE = 16384;

/** @param {import("../actor/page.js").Subject} subject */
export function terminalPane(subject) {
  const keyboard = h("textarea", {
    ariaLabel: "Terminal input",
    autocapitalize: "off",
    spellcheck: false,
    disabled: true,
  });
  const screen = new TerminalScreen(keyboard);
  const status = h("small", { role: "status" }, "It wakes the actor, and ends when you leave this page.");
  const container = h("select", { ariaLabel: "Container" });
  const start = button("Start a shell", run, "primary");
  let modes = { applicationKeys: false, bracketedPaste: false };
  let [tag, unsent, isSending, isStale] = ["", "", false, false];
  let size = { columns: 80, rows: 24 };

  async function run() {
    start.hidden = container.disabled = true;
    screen.clear();
    fill(status, "Starting…");
    size = screen.size ?? size;
    let ending = "The connection was lost.";
    try {
      const opening = { ...subject.ref, container: container.value, size };
      for await (const messages of batches(await send("terminal", opening, { signal: subject.signal }))) {
        for (const message of messages) ending = take(message) ?? ending;
        screen.followOutput();
      }
    } catch (error) {
      ending = explain(error);
    }
    [tag, unsent] = ["", ""];
    fill(status, ending);
    keyboard.disabled = true;
    start.hidden = container.disabled = false;
  }

  /**
   * Returns why the shell has ended, if it has.
   * @param {{screen?: ScreenFrame, attached?: string, asleep?: true, exit?: number, error?: Error}} message
   */
  function take(message) {
    if (message.screen) screen.draw((modes = message.screen));
    if (message.asleep) fill(status, "The actor was suspended. Type to wake it.");
    if (message.attached) {
      tag = message.attached;
      fill(status, "Connected. Shift+Tab leaves the terminal.");
      keyboard.disabled = false;
      keyboard.focus();
      flush();
    }
    return message.exit === undefined
      ? message.error?.message
      : `The shell exited with code ${message.exit}.`;
  }

  /** One request at a time, so that keys arrive in order. */
  async function flush() {
    isStale = true;
    if (isSending) return;
    isSending = true;
    while (tag && (isStale || unsent)) {
      const end = unsent.slice(0, PIECE).isWellFormed() ? PIECE : PIECE + 1;
      const keys = unsent.slice(0, end).toWellFormed();
      [unsent, isStale, size] = [unsent.slice(end), false, screen.size ?? size];
      await send(`terminal/${tag}`, { keys, size }).catch((error) => {
        // What follows lost keys could be another command altogether.
        unsent = "";
        if (tag) fill(status, `Some keys were not sent: ${explain(error)}`);
      });
    }
    isSending = false;
  }

  /** @param {string} keys */
  function type(keys) {
    unsent += keys;
    screen.scrollToEnd();
    flush();
  }

  function takeText() {
    type(keyboard.value);
    keyboard.value = "";
  }

  keyboard.onkeydown = (event) => {
    const keys = encodeKey(event, modes.applicationKeys);
    if (keys === undefined) return;
    event.preventDefault();
    type(keys);
  };
  keyboard.addEventListener("input", (event) => /** @type {InputEvent} */ (event).isComposing || takeText());
  keyboard.addEventListener("compositionend", takeText);
  screen.element.onpaste = (event) => {
    event.preventDefault();
    type(encodePaste(event.clipboardData?.getData("text/plain") ?? "", modes.bracketedPaste));
  };
  // While text is selected the keyboard is the browser's, so that Ctrl+C copies.
  screen.element.onclick = () => getSelection()?.isCollapsed && keyboard.focus({ preventScroll: true });
  new ResizeObserver(flush).observe(screen.element);
  subject.watch(() => {
    const names = subject.template?.containers.map(({ name }) => name) ?? [];
    container.hidden = names.length < 2;
    fill(container, ...options(names));
  });
  return [h("div", "tools", start, container, status), h("div", "terminal", screen.element)];
}

/** The lines of JSON that arrive together. @param {Response} response */
async function* batches(response) {
  const reader = /** @type {NonNullable<Response["body"]>} */ (response.body)
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop() ?? "";
    yield whole.map((line) => JSON.parse(line));
  }
}
