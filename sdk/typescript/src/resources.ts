/** Atespaces, templates, secrets and tags. Their calls return the API's own records. */

import { clone, create, isMessage } from "@bufbuild/protobuf";

import { pause, type Raw } from "./connection.js";
import {
  AbortedError,
  AlreadyExistsError,
  GoldenFailedError,
  InvalidArgumentError,
  NotFoundError,
} from "./errors.js";
import { ignoring } from "./grpc/status.js";
import type { Abortable } from "./grpc/stub.js";
import { Images } from "./images.js";
import { fromManifest, type Manifest } from "./manifest.js";
import * as proto from "./proto.js";
import { parseRef, type Ref, type Scope } from "./scope.js";
import { toBytes } from "./upload.js";
import { type WaitOptions, waitWithin } from "./waiting.js";

const FIRST_POLL_MS = 10;
const LONGEST_POLL_MS = 250;

interface CreateOptions extends Abortable {
  /** Accepts one of that name, whatever it holds. */
  existOk?: boolean | undefined;
}

interface Calls<Resource> {
  isGlobal?: true;
  get(raw: Raw, ref: Ref, call: Abortable): Promise<Resource>;
  delete(raw: Raw, ref: Ref, call: Abortable): Promise<unknown>;
  list(raw: Raw, request: object, call: Abortable): Promise<{ nextPageToken: string; items: Resource[] }>;
}

class Collection<Resource> {
  /** @internal */
  protected readonly scope: Scope;
  readonly #calls: Calls<Resource>;

  /** @internal */
  constructor(scope: Scope, calls: Calls<Resource>) {
    this.scope = scope;
    this.#calls = calls;
  }

  async get(name: string, options: Abortable = {}): Promise<Resource> {
    const ref = parseRef(name, await this.#atespace(options));
    return this.scope.connection.repeatable(options, (raw, call) => this.#calls.get(raw, ref, call));
  }

  async *list(options: Abortable = {}): AsyncGenerator<Resource, void> {
    const atespace = await this.#atespace(options);
    const pages = this.scope.pages(options, (raw, page, call) =>
      this.#calls.list(raw, { ...page, atespace }, call),
    );
    for await (const { items } of pages) yield* items;
  }

  async delete(name: string, options: Abortable & { missingOk?: boolean } = {}): Promise<void> {
    const { missingOk = false } = options;
    const ref = parseRef(name, await this.#atespace(options));
    await this.scope.connection[missingOk ? "repeatable" : "atMostOnce"](options, (raw, call) =>
      this.#calls.delete(raw, ref, call),
    ).catch(ignoring(NotFoundError, missingOk));
  }

  /** @internal */
  protected async add(
    name: string,
    options: CreateOptions,
    attempt: (raw: Raw, call: Abortable) => Promise<Resource>,
  ): Promise<Resource> {
    const { connection } = this.scope;
    if (!options.existOk) return connection.atMostOnce(options, attempt);
    const made = await connection.repeatable(options, attempt).catch(ignoring(AlreadyExistsError));
    return made ?? this.get(name, options);
  }

  async #atespace(options: Abortable): Promise<string> {
    return this.#calls.isGlobal ? "" : this.scope.atespace(options);
  }
}

export class Atespaces extends Collection<proto.Atespace> {
  /** @internal */
  constructor(scope: Scope) {
    super(scope, {
      isGlobal: true,
      get: (raw, atespace, call) => raw.control.getAtespace({ atespace }, call),
      delete: (raw, atespace, call) => raw.control.deleteAtespace({ atespace }, call),
      list: (raw, request, call) =>
        raw.control.listAtespaces(request, call).then((page) => ({ ...page, items: page.atespaces })),
    });
  }

  create(name: string, options: CreateOptions = {}): Promise<proto.Atespace> {
    return this.add(name, options, (raw, call) =>
      raw.control.createAtespace({ atespace: { metadata: { name } } }, call),
    );
  }
}

export class Tags extends Collection<proto.Tag> {
  /** @internal */
  constructor(scope: Scope) {
    super(scope, {
      get: (raw, tag, call) => raw.control.getTag({ tag }, call),
      delete: (raw, tag, call) => raw.control.deleteTag({ tag }, call),
      list: (raw, request, call) =>
        raw.control.listTags(request, call).then((page) => ({ ...page, items: page.tags })),
    });
  }
}

/** No call returns a secret's value. */
export class Secrets extends Collection<proto.Secret> {
  /** @internal */
  constructor(scope: Scope) {
    super(scope, {
      get: (raw, secret, call) => raw.hibernal.getSecret({ secret }, call),
      delete: (raw, secret, call) => raw.hibernal.deleteSecret({ secret }, call),
      list: (raw, request, call) =>
        raw.hibernal.listSecrets(request, call).then((page) => ({ ...page, items: page.secrets })),
    });
  }

  /** Creates or replaces it. `grant`, if given, replaces the list of other atespaces that may use it. */
  async set(
    name: string,
    value: string | Uint8Array,
    options: Abortable & { grant?: readonly string[] } = {},
  ): Promise<proto.Secret> {
    const ref = parseRef(name, await this.scope.home(options));
    const grant = options.grant && [...options.grant];
    const request = { secret: { metadata: ref, grantedAtespaces: grant }, value: toBytes(value) };
    // To an update, an empty value means the old one.
    if (request.value.length === 0) throw new InvalidArgumentError("a secret cannot be empty");
    return this.scope.connection.repeatable(options, async ({ hibernal }, call) => {
      const old = await hibernal.getSecret({ secret: ref }, call).catch(ignoring(NotFoundError));
      if (old) return hibernal.updateSecret({ ...request, secret: grant ? request.secret : old }, call);
      const made = await hibernal.createSecret(request, call).catch(ignoring(AlreadyExistsError));
      if (made) return made;
      throw new AbortedError(`secret ${name} was created meanwhile`);
    });
  }
}

export class Templates extends Collection<proto.ActorTemplate> {
  /** @internal */
  constructor(scope: Scope) {
    super(scope, {
      get: (raw, actorTemplate, call) => raw.control.getActorTemplate({ actorTemplate }, call),
      delete: (raw, actorTemplate, call) => raw.control.deleteActorTemplate({ actorTemplate }, call),
      list: (raw, request, call) =>
        raw.control
          .listActorTemplates(request, call)
          .then((page) => ({ ...page, items: page.actorTemplates })),
    });
  }

  /** Resolves its images' tags to digests, and unless `wait` is false waits for its golden snapshot. */
  async create(
    manifest: Manifest | proto.ActorTemplate,
    options: CreateOptions & WaitOptions & { wait?: boolean } = {},
  ): Promise<proto.ActorTemplate> {
    const actorTemplate = isMessage(manifest, proto.ActorTemplateSchema)
      ? clone(proto.ActorTemplateSchema, manifest)
      : fromManifest(proto.ActorTemplateSchema, manifest);
    const name = actorTemplate.metadata?.name ?? "";
    const atespace = actorTemplate.metadata?.atespace || (await this.scope.home(options));
    // Without what the server sets, so that a record can be a manifest.
    actorTemplate.metadata = create(proto.ResourceMetadataSchema, { atespace, name });
    actorTemplate.status = undefined;
    for (const container of actorTemplate.containers) {
      container.image = await this.#pinned(container.image, options);
    }
    for (const { image } of actorTemplate.volumes) {
      if (image) image.reference = await this.#pinned(image.reference, options);
    }
    const made = await this.add(`${atespace}/${name}`, options, (raw, call) =>
      raw.control.createActorTemplate({ actorTemplate }, call),
    );
    return options.wait === false || isReady(made) ? made : this.wait(`${atespace}/${name}`, options);
  }

  /** Until its golden snapshot is ready. Throws GoldenFailedError if the build has failed. */
  wait(name: string, options: WaitOptions = {}): Promise<proto.ActorTemplate> {
    return waitWithin(options, `the golden snapshot of ${name}`, async (call) => {
      for (let ms = FIRST_POLL_MS; ; ms = Math.min(1.1 * ms, LONGEST_POLL_MS)) {
        const template = await this.get(name, call);
        if (isReady(template)) return template;
        await pause(ms, call.signal);
      }
    });
  }

  async #pinned(reference: string, options: Abortable): Promise<string> {
    const needsDigest = reference && !reference.includes("@");
    return needsDigest ? new Images(this.scope.connection).pull(reference, options) : reference;
  }
}

function isReady({ metadata, status, snapshotConfig }: proto.ActorTemplate): boolean {
  const golden = status?.goldenSnapshotStatus;
  if (golden?.errorMessage) {
    throw new GoldenFailedError(`the golden snapshot of ${metadata?.name} failed: ${golden.errorMessage}`);
  }
  return (
    !!golden?.goldenTag || snapshotConfig?.goldenSnapshotConfig?.mode === proto.GoldenSnapshotMode.DISABLED
  );
}
