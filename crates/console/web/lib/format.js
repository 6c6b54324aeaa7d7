// Quantities and names, for people.

/** @type {(number: number | string | undefined) => string} */
export const count = (number) => Number(number ?? 0).toLocaleString("en");

/** @type {(number: number) => string} */
const rounded = (number) => String(Number(number.toFixed(number < 1 ? 2 : number < 100 ? 1 : 0)));

/** @param {number | string | undefined} size */
export function bytes(size) {
  const number = Number(size ?? 0);
  const power = Math.min(4, Math.floor(Math.log2(Math.max(number, 1)) / 10));
  return `${rounded(number / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @type {(millicores: number | string | undefined) => string} */
export const cores = (millicores) => `${rounded(Number(millicores ?? 0) / 1000)} CPU`;

/** @type {(duration: string | undefined) => number} */
export const milliseconds = (duration) => 1000 * parseFloat(duration ?? "0");

/** @type {(ms: number) => string} */
export const duration = (ms) => (ms < 1000 ? `${rounded(ms)} ms` : `${rounded(ms / 1000)} s`);

/** @param {string} time */
export function age(time) {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [size, unit] =
    seconds < 60 ? [1, "s"] : seconds < 3600 ? [60, "m"] : seconds < 172800 ? [3600, "h"] : [86400, "d"];
  return `${Math.floor(seconds / size)}${unit}`;
}

// Swedish happens to write dates as ISO 8601 does.
const CLOCK = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });

/** In the browser's time zone. @type {(time: string) => string} */
export const moment = (time) => CLOCK.format(new Date(time));

/** An enum's value without its prefix. @type {(value: string | undefined) => string} */
export const word = (value = "") => value.slice(value.lastIndexOf("_") + 1).toLowerCase();

/** @type {(ref: Ref) => string} */
export const path = (ref) => `${ref.atespace}/${ref.name}`;

/** @type {(ref: Ref) => Ref} */
export const reference = ({ atespace, name }) => ({ atespace, name });
