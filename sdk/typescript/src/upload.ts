/** What is sent in pieces. */

import { InvalidArgumentError } from "./errors.js";

const PIECE_BYTES = 1 << 20;

type Whole = string | Uint8Array;
/** Text, bytes, or a stream of either, such as a Node or web stream. */
export type Data = Whole | Iterable<Whole> | AsyncIterable<Whole>;

export function isWhole(data: Data): data is Whole {
  return typeof data === "string" || data instanceof Uint8Array;
}

export function toBytes(data: Whole): Uint8Array {
  if (!isWhole(data)) throw new InvalidArgumentError("data must be strings or Uint8Arrays");
  return typeof data === "string" ? Buffer.from(data) : data;
}

/**
 * The messages that carry `data`, of which the first also has `head`. The last says that it is, and is
 * the only one for a little data.
 */
export async function* pieces<Head extends object>(
  head: Head,
  data: Data,
): AsyncGenerator<Partial<Head> & { data?: Uint8Array; last: boolean }, void> {
  let fields: Partial<Head> = head;
  for await (const part of isWhole(data) ? [data] : data) {
    const bytes = toBytes(part);
    for (let start = 0; start < bytes.length; start += PIECE_BYTES) {
      const last = isWhole(data) && start + PIECE_BYTES >= bytes.length;
      yield { ...fields, data: bytes.subarray(start, start + PIECE_BYTES), last };
      if (last) return;
      fields = {};
    }
  }
  yield { ...fields, last: true };
}
