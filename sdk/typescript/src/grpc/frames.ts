/** gRPC's framing: each message follows a flag byte and its length. */

import { InternalError } from "../errors.js";

const HEAD_BYTES = 5;
/** The server's largest replies, a fork's 1000 records, fit. */
const MAX_MESSAGE_BYTES = 1 << 30;

export function frame(message: Uint8Array): Buffer {
  const framed = Buffer.allocUnsafe(HEAD_BYTES + message.length);
  framed.writeUInt32BE(message.length, framed.writeUInt8(0));
  framed.set(message, HEAD_BYTES);
  return framed;
}

export class Unframer {
  #pieces: Buffer[] = [];
  #bytes = 0;
  /** Pieces are joined only once this many bytes have come, so that a long message is copied once. */
  #needed = HEAD_BYTES;

  get isBetweenMessages(): boolean {
    return this.#bytes === 0;
  }

  /** Returns the messages that this piece completes. */
  push(piece: Buffer): Buffer[] {
    this.#pieces.push(piece);
    this.#bytes += piece.length;
    if (this.#bytes < this.#needed) return [];
    let rest = this.#pieces.length === 1 ? piece : Buffer.concat(this.#pieces, this.#bytes);
    const messages = [];
    while (rest.length >= (this.#needed = frameLength(rest))) {
      messages.push(rest.subarray(HEAD_BYTES, this.#needed));
      rest = rest.subarray(this.#needed);
    }
    this.#pieces = rest.length ? [rest] : [];
    this.#bytes = rest.length;
    return messages;
  }
}

/** As far as can be told from its start. */
function frameLength(start: Buffer): number {
  if (start.length < HEAD_BYTES) return HEAD_BYTES;
  const length = start.readUInt32BE(1);
  if (start[0] !== 0 || length > MAX_MESSAGE_BYTES) throw new InternalError("the reply is not plain gRPC");
  return HEAD_BYTES + length;
}
