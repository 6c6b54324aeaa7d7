/**
 * Files and trees on this machine. `tar` is loaded only by the programs that need it.
 *
 * Calls that move little data block, since passing one to another thread takes several times as long.
 */

import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { promisify } from "node:util";

import { DataLossError } from "./errors.js";
import type { Entry } from "./tar.js";

const BUFFER_BYTES = 1 << 20;
const LITTLE_BYTES = 64 << 10;
/** Without set-user-id and its kin, which an actor must not be able to plant here. */
export const PERMISSIONS = 0o777;
const OWNER_PERMISSIONS = 0o700;

type Bytes = AsyncGenerator<Uint8Array, void>;

/** All of it, or exactly `size` bytes. */
export async function* readFile(path: string, size = Infinity): Bytes {
  if (size <= LITTLE_BYTES) {
    const whole = fs.readFileSync(path);
    if (whole.length >= size) return yield whole.subarray(0, size);
  }
  await using file = await fs.promises.open(path);
  for (let left = size; left > 0;) {
    const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(Math.min(left, BUFFER_BYTES)));
    if (bytesRead === 0 && size === Infinity) return;
    if (bytesRead === 0) throw new DataLossError(`${path} shrank while it was being read`);
    left -= bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}

/** A failure leaves what was there. */
export async function writeFile(path: string, mode: number, data: AsyncIterable<Uint8Array>): Promise<void> {
  fs.mkdirSync(dirname(path), { recursive: true });
  await replace(path, (staged) => create(staged, { mode, data }));
}

/** A tar archive of what a directory holds, without its sockets, FIFOs and devices. */
export async function* pack(directory: string, { follow = false } = {}): Bytes {
  const { encode } = await import("./tar.js");
  yield* gathered(encode(walk(directory, "", follow ? fs.statSync : fs.lstatSync)));
}

async function* walk(root: string, prefix: string, stat: (path: string) => fs.Stats): AsyncGenerator<Entry, void> {
  for (const name of await fs.promises.readdir(`${root}/${prefix}`)) {
    // `join` would drop a `..` of the root's that follows a link.
    const [path, source] = [prefix + name, `${root}/${prefix}${name}`];
    const info = stat(source);
    const entry = { path, linkpath: "", mode: info.mode & 0o7777, size: 0, mtime: info.mtime, data: [] };
    if (info.isFile()) yield { ...entry, type: "File", size: info.size, data: readFile(source, info.size) };
    if (info.isSymbolicLink()) yield { ...entry, type: "SymbolicLink", linkpath: fs.readlinkSync(source) };
    if (info.isDirectory()) {
      yield { ...entry, type: "Directory" };
      yield* walk(root, `${path}/`, stat);
    }
  }
}

/** Unpacks what an actor may have forged. Gives the names of the links that it left out. */
export async function unpack(directory: string, archive: AsyncIterable<Uint8Array>): Promise<string[]> {
  const { decode } = await import("./tar.js");
  fs.mkdirSync(directory, { recursive: true });
  const root = await fs.promises.realpath(directory);
  // Those known to be real directories. None is ever replaced, so nothing is written through a link.
  const directories = new Set<string>();
  const files = new Set<string>();
  const leftOut = [];

  for await (const entry of decode(archive)) {
    const parts = partsInside(entry.path);
    const isDirectory = entry.type === "Directory";
    let path = root;
    for (const [index, part] of parts.entries()) {
      path = join(path, part);
      const isLast = index === parts.length - 1;
      if (directories.has(path) || (isLast && !isDirectory)) continue;
      await makeDirectory(path, isLast ? entry.mode : PERMISSIONS);
      directories.add(path);
    }
    if (isDirectory) continue;
    if (path === root) throw new DataLossError("the actor's archive has an entry with no name");

    if (entry.type === "SymbolicLink") {
      if (staysInside(entry.linkpath, parts.length - 1)) {
        await replace(path, (staged) => fs.promises.symlink(entry.linkpath, staged));
        files.delete(path);
      } else leftOut.push(parts.join("/"));
      continue;
    }
    const original = entry.type === "Link" && join(root, ...partsInside(entry.linkpath));
    if (original && files.has(original)) await replace(path, (staged) => fs.promises.link(original, staged));
    else if (entry.type === "File") await replace(path, (staged) => create(staged, entry));
    else throw new DataLossError(`the actor's archive has an entry that is no file: ${entry.path}`);
    files.add(path);
  }
  return leftOut;
}

async function makeDirectory(path: string, mode: number): Promise<void> {
  await fs.promises.mkdir(path, (mode & PERMISSIONS) | OWNER_PERMISSIONS).catch(async (error) => {
    if (error.code !== "EEXIST") throw error;
    const info = fs.lstatSync(path);
    if (info.isSymbolicLink()) throw new DataLossError(`the download would write through the link ${path}`);
    if (!info.isDirectory()) throw error;
  });
}

/** Has `make` work under another name, so that `path` is only ever the old thing or the whole new one. */
async function replace(path: string, make: (staged: string) => Promise<void>): Promise<void> {
  const staged = join(dirname(path), `.hibernal-${randomUUID()}`);
  try {
    await make(staged);
    fs.renameSync(staged, path);
  } finally {
    // Also after a rename of one hard link over another, which does nothing.
    if (fs.lstatSync(staged, { throwIfNoEntry: false })) fs.unlinkSync(staged);
  }
}

async function create(path: string, from: Pick<Entry, "mode" | "data"> & { mtime?: Date }): Promise<void> {
  const file = fs.openSync(path, "wx", from.mode & PERMISSIONS);
  try {
    for await (const piece of gathered(from.data)) {
      await (piece.length > LITTLE_BYTES ? promisify(fs.writeFile) : fs.writeFileSync)(file, piece);
    }
    if (from.mtime) fs.futimesSync(file, from.mtime, from.mtime);
  } finally {
    fs.closeSync(file);
  }
}

/** Each message, and each passage to the thread that writes, has a cost. */
async function* gathered(pieces: Entry["data"]): Bytes {
  const held = [];
  let size = 0;
  for await (const piece of pieces) {
    held.push(piece);
    size += piece.length;
    if (size < BUFFER_BYTES) continue;
    yield held.length === 1 ? held.pop()! : Buffer.concat(held.splice(0));
    size = 0;
  }
  if (size) yield Buffer.concat(held);
}

function partsOf(path: string): string[] {
  return path.split("/").filter((part) => part && part !== ".");
}

function isRelative(path: string): boolean {
  // Windows takes these for a separator and a drive.
  return !path.startsWith("/") && !(process.platform === "win32" && /[\\:]/.test(path));
}

function partsInside(name: string): string[] {
  const parts = partsOf(name);
  if (isRelative(name) && !parts.includes("..")) return parts;
  throw new DataLossError(`the actor's archive has an entry outside the directory: ${name}`);
}

/** A `..` after a name is refused, since that name may be another link. */
function staysInside(target: string, depth: number): boolean {
  const parts = partsOf(target);
  const ups = parts.filter((part) => part === "..").length;
  return isRelative(target) && ups <= depth && !parts.includes("..", ups);
}
