/** From what a caller wants launched to the API's request. */

import { randomUUID } from "node:crypto";

import type { MessageInitShape } from "@bufbuild/protobuf";

import { type Command, toArgv } from "./commands.js";
import { type Egress, egressRules } from "./egress.js";
import { InvalidArgumentError } from "./errors.js";
import * as proto from "./proto.js";
import { parseRef } from "./scope.js";
import { bytes, type Duration, fromWord, integer, type Size, toDuration, type Word } from "./units.js";

const PLACEHOLDER = "injected-by-hibernal";

export type Strings = Readonly<Record<string, string>>;

/** What is done to an actor without a call. Each field overrides its template's, and 0 means never. */
export interface Policy {
  freezeAfter?: Duration | undefined;
  suspendAfter?: Duration | undefined;
  deleteAfter?: Duration | undefined;
  checkpointEvery?: Duration | undefined;
  keepSnapshots?: number | undefined;
  onCrash?: Word<typeof proto.OnCrash> | undefined;
  onNodeLoss?: Word<typeof proto.OnNodeLoss> | undefined;
}

interface FromImage {
  /** It boots cold. A tag is resolved to a digest. */
  image: string;
  /** It runs to completion. With none, the actor only serves commands and files. */
  command?: Command | undefined;
  env?: Strings | undefined;
  /** 1 by default. */
  cpus?: number | undefined;
  /** 1 GiB by default. */
  memory?: Size | undefined;
  disk?: Size | undefined;
}

type Without<Keys extends string> = { [Key in Keys]?: undefined };

/** A template or tag is `NAME` or `ATESPACE/NAME`. */
type Source =
  | (FromImage & Without<"template" | "tag">)
  | ({ template: string } & Without<"tag" | keyof FromImage>)
  | ({ tag: string } & Without<"template" | keyof FromImage>);

interface Settings extends Egress {
  /** By default the server picks one. */
  name?: string | undefined;
  labels?: Strings | undefined;
  /** The workload reads them in /.hibernal/actor/parameters.json. */
  parameters?: Strings | undefined;
  annotations?: Strings | undefined;
  policy?: Policy | undefined;
  /** Ports that anyone may reach through the gateway. */
  publicPorts?: readonly number[] | undefined;
  /** By default a random one, which makes the SDK's own retries safe. Give one to make yours safe. */
  idempotencyKey?: string | undefined;
}

export type LaunchSpec = Source & Settings;

export function launchRequest(
  spec: LaunchSpec,
  atespace: string,
): MessageInitShape<typeof proto.LaunchActorRequestSchema> {
  const { name, template, tag, image, labels, parameters, annotations, policy, publicPorts = [] } = spec;
  if ([template, tag, image].filter(Boolean).length !== 1) {
    throw new InvalidArgumentError("a launch needs exactly one of `template`, `tag` and `image`");
  }
  const placeholders = (spec.secrets ?? []).flatMap(({ env }) => (env ? [env] : []));
  const forImage = [spec.command, spec.env, spec.cpus, spec.memory, spec.disk, ...placeholders];
  if (!image && forImage.some((setting) => setting !== undefined)) {
    throw new InvalidArgumentError("`command`, `env`, `cpus`, `memory` and `disk` go only with `image`");
  }
  const rules = egressRules(spec, atespace);
  return {
    actor: {
      metadata: { atespace, name },
      actorTemplate: template ? parseRef(template, atespace) : undefined,
      sourceTag: tag ? parseRef(tag, atespace) : undefined,
      labels,
      parameters,
      annotations,
      policy: policy && toPolicy(policy),
      publicPorts: [...publicPorts],
    },
    image: image ? toImage({ ...spec, image }, placeholders) : undefined,
    egressPolicy: rules && { rules },
    idempotencyKey: spec.idempotencyKey || randomUUID(),
  };
}

function toImage(spec: FromImage, placeholders: string[]): MessageInitShape<typeof proto.FromImageSchema> {
  const { image, command, cpus = 1, memory = "1Gi", disk = 0 } = spec;
  const env = { ...spec.env, ...Object.fromEntries(placeholders.map((name) => [name, PLACEHOLDER])) };
  return {
    reference: image,
    command: command === undefined ? [] : toArgv(command),
    env: Object.entries(env).map(([name, value]) => ({ name, value })),
    limits: {
      cpuMillicores: integer(Math.round(cpus * 1000), "cpus"),
      memoryBytes: bytes(memory),
      diskBytes: bytes(disk),
    },
  };
}

export function toPolicy(policy: Policy): Omit<proto.Policy, "$typeName"> {
  return {
    freezeAfter: toDuration(policy.freezeAfter),
    suspendAfter: toDuration(policy.suspendAfter),
    deleteAfter: toDuration(policy.deleteAfter),
    checkpointEvery: toDuration(policy.checkpointEvery),
    keepSnapshots: policy.keepSnapshots ?? 0,
    onCrash: fromWord(proto.OnCrash, policy.onCrash),
    onNodeLoss: fromWord(proto.OnNodeLoss, policy.onNodeLoss),
  };
}
