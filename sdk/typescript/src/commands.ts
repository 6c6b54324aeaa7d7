/** Starting commands. */

import { randomUUID } from "node:crypto";

import type { Connection } from "./connection.js";
import type { Abortable } from "./grpc/stub.js";
import type { Strings } from "./launch.js";
import { OWN_TAG, Process, type ResultOptions } from "./process.js";
import type { Ref } from "./scope.js";
import { Transcript } from "./transcript.js";
import { type Duration, integer, toDuration } from "./units.js";
import { type Data, isWhole, toBytes } from "./upload.js";

const MAX_FIRST_INPUT_BYTES = 64 << 10;

/** A list is run as it is, and a string by `/bin/sh -c`. */
export type Command = string | readonly string[];

interface CommandOptions extends Abortable {
  /** Its standard input. */
  input?: Data | undefined;
  env?: Strings | undefined;
  cwd?: string | undefined;
  /** `NAME` or `UID`, with or without `:GROUP`. The image's by default. */
  user?: string | undefined;
  /** The template's first by default. */
  container?: string | undefined;
  /** After this long it is killed, and its result has `timedOut`. */
  timeout?: Duration | undefined;
}

export interface ExecOptions extends CommandOptions, ResultOptions {}

export interface SpawnOptions extends CommandOptions {
  /** A name to attach by. Only one running command may have it. */
  tag?: string | undefined;
  /** Keeps its input open for `write`. */
  openInput?: boolean | undefined;
  /** Runs it on a terminal, whose input stays open. */
  terminal?: { columns: number; rows: number } | undefined;
  /** Its running does not keep the actor awake, as suits a server. */
  background?: boolean | undefined;
}

export function toArgv(command: Command): string[] {
  return typeof command === "string" ? ["/bin/sh", "-c", command] : [...command];
}

export async function start(
  connection: Connection,
  actor: Ref,
  command: Command,
  options: SpawnOptions,
): Promise<Process> {
  const { container, env = {}, user, tag, terminal, background, openInput = false, input = "" } = options;
  const whole = isWhole(input) ? toBytes(input) : undefined;
  const firstInput = whole && whole.length <= MAX_FIRST_INPUT_BYTES ? whole : undefined;
  const key = randomUUID();
  const request = {
    actor,
    container,
    input: firstInput,
    // With it, a repeated request follows the command that the first one started.
    idempotencyKey: key,
    command: {
      argv: toArgv(command).map((word) => Buffer.from(word)),
      env: Object.fromEntries(Object.entries(env).map(([name, value]) => [name, Buffer.from(value)])),
      directory: Buffer.from(options.cwd ?? ""),
      timeLimit: toDuration(options.timeout),
      openInput: openInput || !firstInput,
      user,
      tag: tag || OWN_TAG + key,
      terminal,
      background,
    },
  };
  const transcript = await connection.repeatable(options, ({ workspace }, call) =>
    Transcript.open(call, (call) => workspace.exec(request, call)),
  );
  const process = new Process(connection, { actor, container }, transcript, 0);
  if (!firstInput) process.feed(whole ?? input, !openInput && !terminal);
  return process;
}

export async function attach(
  connection: Connection,
  actor: Ref,
  which: number | string,
  { container, offset = 0, signal }: Abortable & { container?: string; offset?: number },
): Promise<Process> {
  const process = typeof which === "number" ? { pid: which } : { tag: which };
  const request = { actor, container, process, offset: integer(offset, "offset") };
  const transcript = await connection.repeatable({ signal }, ({ workspace }, call) =>
    Transcript.open(call, (call) => workspace.attach(request, call)),
  );
  return new Process(connection, { actor, container }, transcript, offset);
}
