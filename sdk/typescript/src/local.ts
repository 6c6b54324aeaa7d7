/** Files and trees on this machine. `tar` is loaded only by the programs that need it. */

import { randomUUID } from "node:crypto";
import { createReadStream, createWriteStream } from "node:fs";
import { mkdir, rename, rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";

import { HibernalError } from "./errors.js";

const BUFFER_BYTES = 1 << 20;
/** Without set-user-id and its kin, which an actor must not be able to plant here. */
export const PERMISSIONS = 0o777;

export async function* readFile(path: string): AsyncGenerator<Uint8Array, void> {
  yield* createReadStream(path, { highWaterMark: BUFFER_BYTES });
}

/** A failure leaves what was there. */
export async function writeFile(path: string, mode: number, data: AsyncIterable<Uint8Array>): Promise<void> {
  const staged = join(dirname(path), `.hibernal-${randomUUID()}`);
  await mkdir(dirname(path), { recursive: true });
  try {
    await pipeline(
      data,
      createWriteStream(staged, { mode: mode & PERMISSIONS, highWaterMark: BUFFER_BYTES }),
    );
    await rename(staged, path);
  } finally {
    await rm(staged, { force: true });
  }
}

/** A tar archive of what a directory holds. */
export async function* pack(directory: string, { follow = false } = {}): AsyncGenerator<Uint8Array, void> {
  const { create } = await import("tar/create");
  yield* create({ cwd: directory, follow, strict: true, maxReadSize: BUFFER_BYTES }, ["."]);
}

/** The archive is the actor's to forge. `tar` refuses entries and links that lead out of the directory. */
export async function unpack(directory: string, archive: AsyncIterable<Uint8Array>): Promise<void> {
  const { Unpack } = await import("tar/unpack");
  await mkdir(directory, { recursive: true });
  const unpacker = new Unpack({ cwd: directory, strict: true, preserveOwner: false });
  unpacker.prependListener("entry", (entry) => (entry.mode &= PERMISSIONS));
  let refusal: (Error & { entry?: { path: string } }) | undefined;
  unpacker.on("error", (error) => (refusal ??= error));
  try {
    await pipeline(archive, unpacker as unknown as NodeJS.WritableStream);
  } catch (error) {
    if (error !== refusal) throw error;
  }
  if (refusal) {
    const what = refusal.entry?.path ?? "the archive";
    throw new HibernalError(`cannot unpack ${what} in ${directory}: ${refusal.message}`, { cause: refusal });
  }
}
