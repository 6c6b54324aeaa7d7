// What xterm sends for keys that are not text.

/** @type {Record<string, string>} */
const PLAIN = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
/** @type {Record<string, string>} */
const CURSOR = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
/** @type {Record<string, string>} */
const FIRST_FUNCTIONS = { F1: "P", F2: "Q", F3: "R", F4: "S" };
/** @type {Record<string, number>} */
const NUMBERED = {
  ...{ Insert: 2, Delete: 3, PageUp: 5, PageDown: 6 },
  ...{ F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21, F11: 23, F12: 24 },
};
const IS_MAC = navigator.userAgent.includes("Mac");

/** Undefined leaves the key to the browser. @type {(event: KeyboardEvent, applicationKeys: boolean) => string | undefined} */
export function encodeKey(event, applicationKeys) {
  const { key, shiftKey, altKey, ctrlKey } = event;
  const isPaste = (key === "Insert" && shiftKey) || (ctrlKey && !IS_MAC && key.toLowerCase() === "v");
  // Shift+Tab is the keyboard's way out.
  const leaves = key === "Tab" && shiftKey;
  if (event.metaKey || event.isComposing || event.getModifierState("AltGraph") || isPaste || leaves) return;

  const modifiers = 1 + Number(shiftKey) + 2 * Number(altKey) + 4 * Number(ctrlKey);
  const letter = CURSOR[key] ?? FIRST_FUNCTIONS[key];
  if (letter && modifiers > 1) return `\x1b[1;${modifiers}${letter}`;
  if (letter) return applicationKeys || key in FIRST_FUNCTIONS ? `\x1bO${letter}` : `\x1b[${letter}`;
  if (key in NUMBERED) return `\x1b[${NUMBERED[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;

  const prefix = altKey ? "\x1b" : "";
  if (key in PLAIN) return prefix + PLAIN[key];
  if (ctrlKey && /^[ @[\\\]^_a-z]$/i.test(key)) return prefix + String.fromCharCode(key.charCodeAt(0) & 0x1f);
  // On a Mac, Option types characters.
  if (altKey && !ctrlKey && !IS_MAC && key.length === 1) return prefix + key;
}

/** Without escapes, with which the text could end its own brackets. @type {(text: string, bracketed: boolean) => string} */
export function encodePaste(text, bracketed) {
  const plain = text.replace(/\r?\n/g, "\r").replaceAll("\x1b", "");
  return bracketed ? `\x1b[200~${plain}\x1b[201~` : plain;
}
