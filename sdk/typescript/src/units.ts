/** Durations, sizes and enums, between what callers write and what the API takes. */

import { type Duration as DurationMessage, durationFromMs, type Timestamp } from "@bufbuild/protobuf/wkt";

import { InvalidArgumentError } from "./errors.js";

/** Milliseconds, or text such as `"500ms"`, `"5m"` or `"1h30m"`. */
export type Duration = number | string;
/** Bytes, or a Kubernetes quantity such as `"512Mi"` or `"2G"`. */
export type Size = number | string;

const UNIT_MS = { ms: 1, s: 1e3, m: 60e3, h: 3600e3, d: 86_400e3, w: 604_800e3 };
const SIZE_PREFIXES = "KMGTP";

export function milliseconds(duration: Duration): number {
  const ms = typeof duration === "number" ? duration : parseDuration(duration);
  if (ms >= 0 && ms <= Number.MAX_SAFE_INTEGER) return ms;
  throw new InvalidArgumentError(`"${duration}" is not a duration; write one like "500ms", "30s" or "1h30m"`);
}

function parseDuration(text: string): number {
  let ms = 0;
  const rest = text.replace(/(\d+(?:\.\d+)?) ?(ms|[smhdw]) ?/gy, (_, count, unit: keyof typeof UNIT_MS) => {
    ms += count * UNIT_MS[unit];
    return "";
  });
  return text && !rest ? ms : NaN;
}

/** It rounds up, since 0 means never. */
export function toDuration(duration: Duration | undefined): DurationMessage | undefined {
  return duration === undefined ? undefined : durationFromMs(Math.ceil(milliseconds(duration)));
}

export function bytes(size: Size): bigint {
  const [, count, prefix, binary] = /^(\d+(?:\.\d+)?(?:e\d+)?)(?:([kKMGTP])(i)?)?$/.exec(String(size)) ?? [];
  const power = prefix ? SIZE_PREFIXES.indexOf(prefix.toUpperCase()) + 1 : 0;
  // By its exponent, as 1.1 * 1000 is not 1100.
  const value = binary ? Number(count) * 1024 ** power : Number(power ? `${count}e${3 * power}` : count);
  if (value <= Number.MAX_SAFE_INTEGER) return BigInt(Math.ceil(value));
  throw new InvalidArgumentError(`"${size}" is not a size; write a number of bytes, or one like "512Mi"`);
}

export function integer(value: number, what: string): bigint {
  if (Number.isSafeInteger(value)) return BigInt(value);
  throw new InvalidArgumentError(`${what}: ${value} is not a whole number`);
}

export function toDate(time: Timestamp | undefined): Date {
  return new Date(Number(time?.seconds ?? 0) * 1e3 + (time?.nanos ?? 0) / 1e6);
}

/** The values of a generated enum, as the SDK spells them. */
export type Word<Enum> = Lowercase<Exclude<keyof Enum & string, "UNSPECIFIED">>;

export function toWord<Enum extends Record<number, string>>(values: Enum, value: number): Word<Enum> {
  return (values[value] ?? "unspecified").toLowerCase() as Word<Enum>;
}

export function fromWord<Enum extends object>(values: Enum, word: Word<Enum> | undefined): number {
  if (word === undefined) return 0;
  const known = Object.entries(values).filter(([, value]) => typeof value === "number" && value !== 0);
  const found = known.find(([name]) => name.toLowerCase() === word);
  if (found) return found[1];
  throw new InvalidArgumentError(
    `"${word}" is none of ${known.map(([name]) => name.toLowerCase()).join(", ")}`,
  );
}

/** As UTF-8, with a byte-order mark left in. */
export function toText(data: Uint8Array): string {
  return Buffer.from(data.buffer, data.byteOffset, data.length).toString();
}
