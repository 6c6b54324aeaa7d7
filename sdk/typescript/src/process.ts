/** A command that has been started, and what comes of it. */

import { StringDecoder } from "node:string_decoder";

import type { Connection } from "./connection.js";
import { FailedPreconditionError, HibernalError, NotFoundError } from "./errors.js";
import { ignoring } from "./grpc/status.js";
import type { Abortable } from "./grpc/stub.js";
import type * as proto from "./proto.js";
import type { Ref } from "./scope.js";
import { Transcript } from "./transcript.js";
import { bytes, type Size, toText } from "./units.js";
import { type Data, isWhole, pieces } from "./upload.js";

/** From 1 on, as Linux numbers them, which this machine may not. */
const SIGNALS = `HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP
  TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`.split(/\s+/);
const STDERR_IN_MESSAGE = 1000;
/** Before a random tag, which unlike a pid never comes to be another command's. */
export const OWN_TAG = "hibernal-sdk-";

export type SignalName = NodeJS.Signals;

export interface Output {
  /** As UTF-8. A character that is split over two pieces comes with the second. */
  text: string;
  data: Uint8Array;
  isStderr: boolean;
  /** How many bytes of both streams came before. */
  offset: number;
  /** How many bytes just before it were no longer kept. */
  skipped: number;
}

export interface ResultOptions extends Abortable {
  /** Throws CommandFailedError unless it exits with 0. */
  check?: boolean | undefined;
  /** How much of the end of each stream to keep. 64 MiB by default. */
  maxOutput?: Size | undefined;
}

export class Result {
  /** 128 plus the signal's number if a signal ended it. */
  readonly exitCode: number;
  /** Linux's number, or 0. */
  readonly signal: number;
  readonly timedOut: boolean;
  readonly stdoutBytes: Buffer;
  readonly stderrBytes: Buffer;
  /** Whether any output is missing. */
  readonly truncated: boolean;
  #stdout: string | undefined;
  #stderr: string | undefined;

  /** @internal */
  constructor(exit: proto.Exit, stdout: Buffer, stderr: Buffer, truncated: boolean) {
    ({ code: this.exitCode, signal: this.signal, timedOut: this.timedOut } = exit);
    [this.stdoutBytes, this.stderrBytes, this.truncated] = [stdout, stderr, truncated];
  }

  /** As UTF-8. It is decoded when first asked for. */
  get stdout(): string {
    return (this.#stdout ??= toText(this.stdoutBytes));
  }

  get stderr(): string {
    return (this.#stderr ??= toText(this.stderrBytes));
  }

  toJSON(): Omit<Result, "stdoutBytes" | "stderrBytes" | "toJSON"> {
    const { exitCode, signal, timedOut, truncated, stdout, stderr } = this;
    return { exitCode, signal, timedOut, truncated, stdout, stderr };
  }

  /** @internal */
  [Symbol.for("nodejs.util.inspect.custom")](): object {
    return this.toJSON();
  }
}

export class CommandFailedError extends HibernalError {
  constructor(readonly result: Result) {
    const how = result.timedOut ? "timed out" : `exited with ${result.exitCode}`;
    const said = toText(result.stderrBytes.subarray(-STDERR_IN_MESSAGE)).trim();
    super(`the command ${how}${said && `: ${said}`}`);
  }
}

/** Leaving an `await using` block kills it. */
export class Process implements AsyncDisposable {
  readonly pid: number;
  /** Where `output` and `wait` go on from. Below 0 means from when they are called. */
  offset: number;
  readonly #connection: Connection;
  readonly #target: { actor: Ref; container: string | undefined; process: { pid?: number; tag?: string } };
  readonly #startTime: string;
  readonly #decoders = [new StringDecoder(), new StringDecoder()] as const;
  #unread: Transcript | undefined;
  #exit: proto.Exit | undefined;
  #inputFailure: { error: unknown } | undefined;
  /** The last write, which the next one waits for. */
  #writing: Promise<unknown> = Promise.resolve();

  /** @internal */
  constructor(
    connection: Connection,
    where: { actor: Ref; container: string | undefined },
    transcript: Transcript,
    offset: number,
  ) {
    this.pid = transcript.started.pid;
    this.offset = offset;
    this.#connection = connection;
    const tag = transcript.started.command?.tag;
    this.#target = { ...where, process: tag?.startsWith(OWN_TAG) ? { tag } : { pid: this.pid } };
    this.#startTime = startTime(transcript);
    // A caller that reads at once goes on with this call, and so misses nothing. Left open, it would hold up
    // the command, and keep both the actor and this program awake.
    this.#unread = transcript;
    setImmediate(() => this.#takeUnread()?.close());
  }

  /** Set once `output` or `wait` has seen it end. */
  get exitCode(): number | undefined {
    return this.#exit?.code;
  }

  /** Its output until it ends. A stream that breaks is taken up where it stopped, which wakes the actor. */
  async *output(options: Abortable = {}): AsyncGenerator<Output, void> {
    for await (const piece of this.#pieces(options)) {
      yield { ...piece, text: this.#decoders[piece.isStderr ? 1 : 0].write(piece.data) };
    }
  }

  /** Waits for its end. The result has the output that was still unread. */
  async wait(options: ResultOptions = {}): Promise<Result> {
    const limit = Number(bytes(options.maxOutput ?? "64Mi"));
    const [stdout, stderr] = [new Tail(limit), new Tail(limit)];
    let hasGap = false;
    for await (const { data, isStderr, skipped } of this.#pieces(options)) {
      (isStderr ? stderr : stdout).push(data);
      hasGap ||= skipped > 0;
    }
    const result = new Result(
      this.#exit!,
      stdout.join(),
      stderr.join(),
      hasGap || stdout.isCut || stderr.isCut,
    );
    if (options.check && result.exitCode !== 0) throw new CommandFailedError(result);
    return result;
  }

  /** To its standard input. Writes keep their order even if they are not awaited. */
  write(data: Data, options: Abortable = {}): Promise<void> {
    return this.#send(data, false, options);
  }

  /** On a terminal, types the end-of-file character. */
  closeInput(options: Abortable = {}): Promise<void> {
    return this.#send("", true, options);
  }

  /** To its process group. A number is Linux's. */
  async signal(which: SignalName | number, options: Abortable = {}): Promise<void> {
    const signal = typeof which === "number" ? which : SIGNALS.findIndex((it) => `SIG${it}` === which) + 1;
    await this.#connection.atMostOnce(options, async (raw, call) => {
      await this.#confirm(call);
      await raw.workspace.signal({ ...this.#target, signal }, call);
    });
  }

  /** Sends SIGKILL, unless it has ended or is gone. */
  async kill(options: Abortable = {}): Promise<void> {
    if (!this.#exit) await this.signal("SIGKILL", options).catch(ignoring(NotFoundError));
  }

  async resize(columns: number, rows: number, options: Abortable = {}): Promise<void> {
    await this.#connection.repeatable(options, async (raw, call) => {
      await this.#confirm(call);
      await raw.workspace.resize({ ...this.#target, size: { columns, rows } }, call);
    });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.kill();
  }

  /**
   * Sends input while the caller reads, as each may wait for the other.
   * @internal
   */
  feed(input: Data, isLast: boolean): void {
    this.#send(input, isLast, {}, { hasJustStarted: true })
      // A command may end, or close its input, without reading it all.
      .catch(ignoring(FailedPreconditionError))
      .catch(ignoring(NotFoundError))
      .catch((error: unknown) => {
        // It would wait for the rest for ever.
        this.#inputFailure = { error };
        return this.kill().catch(() => {});
      });
  }

  #send(data: Data, isLast: boolean, options: Abortable, { hasJustStarted = false } = {}): Promise<void> {
    const target = this.#target;
    const requests = async function* () {
      for await (const piece of pieces(target, data)) yield { ...piece, last: piece.last && isLast };
    };
    const how = isWhole(data) ? "atMostOnce" : "onlyOnce";
    const writing = this.#writing.then(async () => {
      await this.#connection[how](options, async (raw, call) => {
        if (!hasJustStarted) await this.#confirm(call);
        await raw.workspace.sendInput(requests(), call);
      });
    });
    this.#writing = writing.catch(() => {});
    return writing;
  }

  async *#pieces(options: Abortable): AsyncGenerator<Omit<Output, "text">, void> {
    const events = this.#exit ? [] : this.#connection.stream(options, (_, call) => this.#events(call));
    for await (const { event } of events) {
      if (event.case === "exit") this.#exit = event.value;
      if (event.case !== "output") continue;
      const { data, isStderr } = event.value;
      const offset = Number(event.value.offset);
      const skipped = this.offset < 0 ? 0 : offset - this.offset;
      this.offset = offset + data.length;
      yield { data, isStderr, offset, skipped };
    }
    if (this.#inputFailure) throw this.#inputFailure.error;
    if (!this.#exit) throw new NotFoundError(`command ${this.pid} was lost before it ended`);
  }

  async *#events(options: Abortable): AsyncGenerator<proto.ProcessEvent, void> {
    yield* (this.#takeUnread() ?? (await this.#attach(this.offset, options))).read(options);
  }

  /** Goes before whatever acts on a command that is named by its pid. */
  async #confirm(options: Abortable): Promise<void> {
    if (this.#target.process.tag) return;
    (await this.#connection.repeatable(options, (_, call) => this.#attach(-1, call))).close();
  }

  async #attach(offset: number, options: Abortable): Promise<Transcript> {
    const request = { ...this.#target, offset: BigInt(offset) };
    const { workspace } = this.#connection.raw;
    const transcript = await Transcript.open(options, (call) => workspace.attach(request, call));
    if (startTime(transcript) === this.#startTime) return transcript;
    transcript.close();
    throw new NotFoundError(`command ${this.pid} is gone: the actor has lost the memory that held it`);
  }

  #takeUnread(): Transcript | undefined {
    const unread = this.#unread;
    this.#unread = undefined;
    return unread;
  }
}

/** After a revert, another command may get the same pid. */
function startTime({ started }: Transcript): string {
  return `${started.startTime?.seconds}.${started.startTime?.nanos}`;
}

/** The last bytes of a stream. They are copied, since a short piece may be a view of a long buffer. */
class Tail {
  isCut = false;
  #buffer = Buffer.alloc(0);
  #length = 0;

  constructor(readonly limit: number) {}

  push(data: Uint8Array): void {
    if (this.#length + data.length > this.#buffer.length) {
      const kept = this.join();
      this.#buffer = Buffer.allocUnsafe(2 * kept.length + data.length);
      this.#length = kept.copy(this.#buffer);
    }
    this.#buffer.set(data, this.#length);
    this.#length += data.length;
    this.isCut ||= this.#length > this.limit;
  }

  join(): Buffer {
    return this.#buffer.subarray(Math.max(0, this.#length - this.limit), this.#length);
  }
}
