import { randomBytes } from "node:crypto";

import { create } from "@bufbuild/protobuf";

import * as commands from "./commands.js";
import { collect, type Connection } from "./connection.js";
import {
  AbortedError,
  ActorCrashedError,
  FailedPreconditionError,
  InvalidArgumentError,
  NotFoundError,
  PermissionDeniedError,
} from "./errors.js";
import { Files } from "./files.js";
import type { FetchOptions } from "./gateway.js";
import { ignoring } from "./grpc/status.js";
import type { Abortable } from "./grpc/stub.js";
import * as journal from "./journal.js";
import { type Policy, type Strings, toPolicy } from "./launch.js";
import type { Process, Result } from "./process.js";
import * as proto from "./proto.js";
import type { Ref } from "./scope.js";
import { type Duration, fromWord, toDuration, toWord, type Word } from "./units.js";
import { type WaitOptions, waitWithin } from "./waiting.js";

const MAX_CLONES = 1000;
/** How much of its source's name a clone's begins with, so that the whole is still a label. */
const CLONE_STEM_LENGTH = 50;
const KILL_TIMEOUT_MS = 5000;

export type State = Word<typeof proto.ActorState>;
export type Tier = Word<typeof proto.Tier>;
export type Fidelity = Word<typeof proto.SnapshotFidelity>;

/** A clone has its source's labels, parameters and annotations, with these over them. */
export interface Clone {
  name?: string | undefined;
  labels?: Strings | undefined;
  parameters?: Strings | undefined;
  annotations?: Strings | undefined;
}

type Patch = Readonly<Record<string, string | null>>;

/** The maps are merged into the actor's, where `null` removes a key. The policy replaces its own. */
export interface ActorUpdate {
  labels?: Patch | undefined;
  parameters?: Patch | undefined;
  annotations?: Patch | undefined;
  policy?: Policy | undefined;
}

interface SnapshotOptions extends Abortable {
  /** Waits until the snapshot is in storage, and not only on the node's disk. */
  durable?: boolean | undefined;
}

/**
 * A handle on an actor. Its fields are as of its last lifecycle call. `await using` deletes the actor only
 * if the handle came from a launch or a fork.
 */
export class Actor implements AsyncDisposable {
  readonly atespace: string;
  readonly name: string;
  readonly uid: string;
  readonly #connection: Connection;
  readonly #ref: Ref;
  readonly #isOwned: boolean;
  #record: proto.Actor;

  /** @internal */
  constructor(connection: Connection, record: proto.Actor, { isOwned = false } = {}) {
    ({ atespace: this.atespace, name: this.name, uid: this.uid } = record.metadata!);
    this.#connection = connection;
    this.#ref = { atespace: this.atespace, name: this.name };
    this.#isOwned = isOwned;
    this.#record = record;
  }

  get record(): proto.Actor {
    return this.#record;
  }

  get state(): State {
    return toWord(proto.ActorState, this.#record.status?.state ?? 0);
  }

  /** Unset if it has no state yet, or the record came from a watch or a wait. */
  get tier(): Tier | undefined {
    const tier = this.#record.status?.tier;
    return tier ? toWord(proto.Tier, tier) : undefined;
  }

  get labels(): Strings {
    return this.#record.labels;
  }

  get parameters(): Strings {
    return this.#record.parameters;
  }

  get annotations(): Strings {
    return this.#record.annotations;
  }

  /** Set once its job has completed. */
  get exitCode(): number | undefined {
    return this.#record.status?.completion?.exitCode;
  }

  get files(): Files {
    return new Files(this.#connection, this.#ref);
  }

  toString(): string {
    return `${this.atespace}/${this.name}`;
  }

  async refresh(options: Abortable = {}): Promise<this> {
    return this.#keep(await this.#connection.repeatable(options, (_, call) => this.#fetchRecord(call)));
  }

  /** `fidelity` is the most that the snapshot keeps. */
  async suspend(options: SnapshotOptions & { fidelity?: Fidelity } = {}): Promise<this> {
    const how = { mode: durability(options), fidelity: fromWord(proto.SnapshotFidelity, options.fidelity) };
    const { actor } = await this.#connection.repeatable(options, (raw, call) =>
      raw.control.suspendActor({ actor: this.#ref, options: how }, call),
    );
    return this.#keep(actor);
  }

  /** Seldom needed: a command, a file call or a request wakes it too. */
  async resume(options: Abortable = {}): Promise<this> {
    const { actor } = await this.#connection.repeatable(options, (raw, call) =>
      raw.control.resumeActor({ actor: this.#ref }, call),
    );
    return this.#keep(actor);
  }

  /** Snapshots it while it runs. Gives the generation, for `rollBack`. */
  async checkpoint(options: SnapshotOptions = {}): Promise<number> {
    const record = await this.#connection.atMostOnce(options, (raw, call) =>
      raw.hibernal.checkpointActor({ actor: this.#ref, mode: durability(options) }, call),
    );
    return Math.max(...this.#keep(record).#record.status!.snapshots.map(({ generation }) => generation));
  }

  /** Discards the sandbox. The next wake is from the newest snapshot. */
  async revert(options: Abortable = {}): Promise<this> {
    const { actor } = await this.#connection.atMostOnce(options, (raw, call) =>
      raw.control.revertActor({ actor: this.#ref }, call),
    );
    return this.#keep(actor);
  }

  /** Discards the sandbox. The next wake is from that kept snapshot. */
  async rollBack(generation: number, options: Abortable = {}): Promise<this> {
    const record = await this.#connection.atMostOnce(options, (raw, call) =>
      raw.hibernal.rollBackActor({ actor: this.#ref, generation }, call),
    );
    return this.#keep(record);
  }

  async update(update: ActorUpdate, options: Abortable = {}): Promise<this> {
    // A write that loses a race is ABORTED, and the retry reads the record again.
    const record = await this.#connection.repeatable(options, async (raw, call) => {
      const actor = await this.#fetchRecord(call);
      for (const field of ["labels", "parameters", "annotations"] as const) {
        const entries = Object.entries({ ...actor[field], ...update[field] });
        actor[field] = Object.fromEntries(entries.filter((it): it is [string, string] => it[1] !== null));
      }
      if (update.policy) actor.policy = create(proto.PolicySchema, toPolicy(update.policy));
      return raw.control.updateActor({ actor }, call);
    });
    return this.#keep(record);
  }

  /** Wakes it, and keeps its idle policy off for a while. A duration of 0 ends the hold of that name. */
  async hold(duration: Duration, options: Abortable & { name?: string } = {}): Promise<this> {
    const request = { actor: this.#ref, name: options.name ?? "sdk", duration: toDuration(duration) };
    return this.#keep(
      await this.#connection.repeatable(options, (raw, call) => raw.hibernal.holdActor(request, call)),
    );
  }

  /** Makes suspended clones of it as it is now: all of them or none. */
  fork(clones?: 1, options?: Abortable): Promise<[Actor]>;
  fork<const Clones extends readonly (string | Clone)[]>(
    clones: Clones,
    options?: Abortable,
  ): Promise<{ -readonly [Index in keyof Clones]: Actor }>;
  fork(clones: number, options?: Abortable): Promise<Actor[]>;
  async fork(clones: number | readonly (string | Clone)[] = 1, options: Abortable = {}): Promise<Actor[]> {
    if (typeof clones === "number" && !(Number.isInteger(clones) && clones >= 1 && clones <= MAX_CLONES)) {
      throw new InvalidArgumentError(`a fork makes 1 to ${MAX_CLONES} clones, not ${clones}`);
    }
    const named = (typeof clones === "number" ? Array<Clone>(clones).fill({}) : clones).map((clone) => {
      if (typeof clone === "string") return { name: clone };
      const name = clone.name ?? `${this.name.slice(0, CLONE_STEM_LENGTH)}-${randomBytes(5).toString("hex")}`;
      return { ...clone, name };
    });
    const { actors } = await this.#connection.atMostOnce(options, (raw, call) =>
      raw.hibernal.forkActor({ actor: this.#ref, clones: named }, call),
    );
    return actors.map((record) => new Actor(this.#connection, record, { isOwned: true }));
  }

  /** Names its present state, for `launch({ tag })`. A `published` tag is open to other atespaces. */
  tag(name: string, options: Abortable & { published?: boolean } = {}): Promise<proto.Tag> {
    const scope = options.published ? proto.TagScope.PUBLISHED : proto.TagScope.ATESPACE;
    const tag = { metadata: { atespace: this.atespace, name }, sourceActor: this.#ref, scope };
    return this.#connection.atMostOnce(options, (raw, call) =>
      raw.control.createTag({ tag, live: true }, call),
    );
  }

  /** Does nothing if it is gone, even if another actor has taken its name. */
  async delete(options: Abortable = {}): Promise<void> {
    const request = { actor: this.#ref, options: { uid: this.uid } };
    await this.#connection
      .repeatable(options, (raw, call) =>
        raw.control.deleteActor(request, call).catch(async (error: unknown) => {
          // It may be busy, or not be this actor at all.
          if (error instanceof AbortedError) await this.#fetchRecord(call);
          throw error;
        }),
      )
      .catch(ignoring(NotFoundError));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#isOwned) await this.delete();
  }

  /** Until it is in that state, or one of those. Throws if it is deleted, or crashes and will not recover. */
  async waitFor(state: State | readonly State[], options: WaitOptions = {}): Promise<this> {
    const wanted = [state].flat().map((word) => fromWord(proto.ActorState, word));
    await waitWithin(options, `actor ${this} to be ${[state].flat().join(" or ")}`, (call) =>
      this.#until(call, async () => wanted.includes(this.#record.status?.state ?? 0)),
    );
    return this;
  }

  /** Until its job completes, and gives the exit code. It throws as `waitFor` does. */
  async wait(options: WaitOptions = {}): Promise<number> {
    let isJob = false;
    await waitWithin(options, `actor ${this} to complete`, (call) =>
      this.#until(call, async () => {
        if (this.exitCode !== undefined) return true;
        isJob ||= (await this.#template(call))?.containers.some((it) => it.runsToCompletion) ?? true;
        if (isJob) return false;
        throw new FailedPreconditionError(`actor ${this} has no container that runs to completion`);
      }),
    );
    return this.exitCode!;
  }

  /** Runs a command to its end. Aborting the call kills it. */
  async exec(command: commands.Command, options: commands.ExecOptions = {}): Promise<Result> {
    const process = await this.spawn(command, options);
    try {
      return await process.wait(options);
    } catch (error) {
      // Nobody else has a handle on it.
      await process.kill({ signal: AbortSignal.timeout(KILL_TIMEOUT_MS) }).catch(() => {});
      throw error;
    }
  }

  /** Starts a command, which goes on whether or not anybody follows it. */
  spawn(command: commands.Command, options: commands.SpawnOptions = {}): Promise<Process> {
    return commands.start(this.#connection, this.#ref, command, options);
  }

  /** A command that runs or has lately ended, by its pid or tag. */
  attach(which: number | string, options: Abortable & { container?: string; offset?: number } = {}) {
    return commands.attach(this.#connection, this.#ref, which, options);
  }

  processes(options: Abortable & { container?: string } = {}): Promise<proto.Process[]> {
    return this.#connection.repeatable(options, (raw, call) =>
      collect(raw.workspace.listProcesses({ actor: this.#ref, container: options.container }, call)),
    );
  }

  /** It wakes nothing. */
  logs(options: journal.LogOptions = {}): AsyncGenerator<journal.LogLine, void> {
    return journal.logs(this.#connection, this.#ref, options);
  }

  /** What it has posted to http://169.254.17.1/events. It wakes nothing. */
  events(options: journal.EventOptions = {}): AsyncGenerator<journal.ActorEvent, void> {
    return journal.events(this.#connection, this.#ref, options);
  }

  /** A request through the gateway, which wakes it. It is never repeated, and follows no redirect. */
  fetch(path: string, options: FetchOptions = {}): Promise<Response> {
    return this.#connection.gateway.fetch(this.#ref, path, options);
  }

  /** A URL by which a browser enters one of its ports, for an hour by default. */
  async link(
    options: Abortable & { port?: number; path?: string; lifetime?: Duration } = {},
  ): Promise<string> {
    const { port, path, lifetime } = options;
    const { link } = await this.#connection.repeatable(options, (raw, call) =>
      raw.hibernal.createActorLink({ actor: this.#ref, port, path, lifetime: toDuration(lifetime) }, call),
    );
    return link;
  }

  #keep(record: proto.Actor | undefined): this {
    if (record && record.metadata?.uid !== this.uid) throw this.#gone();
    this.#record = record ?? this.#record;
    return this;
  }

  #gone(): NotFoundError {
    return new NotFoundError(`actor ${this} was deleted`);
  }

  async #fetchRecord(call: Abortable): Promise<proto.Actor> {
    const record = await this.#connection.raw.control.getActor({ actor: this.#ref }, call);
    if (record.metadata?.uid !== this.uid) throw this.#gone();
    return record;
  }

  async #until(call: Abortable, isReached: () => Promise<boolean>): Promise<void> {
    let isSeen = false;
    for await (const { kind, actor } of journal.changes(this.#connection, this.#ref, call)) {
      if (kind === proto.ChangeKind.SYNCED && !isSeen) throw this.#gone();
      if (actor?.metadata?.uid !== this.uid) continue;
      if (kind === proto.ChangeKind.DELETED) throw this.#gone();
      isSeen = true;
      this.#keep(actor);
      if (await isReached()) return;
      if (this.state !== "crashed") continue;
      const onCrash = actor.policy?.onCrash || (await this.#template(call))?.policy?.onCrash;
      if (onCrash !== proto.OnCrash.RECOVER) throw new ActorCrashedError(`${this}`, actor.status?.crash);
    }
  }

  /** Unset if it has been deleted, or is not the caller's to read. */
  #template(options: Abortable): Promise<proto.ActorTemplate | undefined> {
    const { actorTemplate } = this.#record;
    return this.#connection
      .repeatable(options, (raw, call) => raw.control.getActorTemplate({ actorTemplate }, call))
      .catch(ignoring(NotFoundError))
      .catch(ignoring(PermissionDeniedError));
  }
}

function durability({ durable }: SnapshotOptions): proto.DurabilityMode {
  return durable ? proto.DurabilityMode.SYNCHRONOUS : proto.DurabilityMode.ASYNCHRONOUS;
}
