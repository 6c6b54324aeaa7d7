/** From `allow` and `secrets` to egress rules. */

import { InvalidArgumentError } from "./errors.js";
import { fromManifest, type Loose } from "./manifest.js";
import { type EgressRule, type EgressRuleJson, EgressRuleSchema } from "./proto.js";
import { parseRef } from "./scope.js";

/** Where the common APIs take a key, each with what goes before it. */
const KEY_HEADERS = { authorization: "Bearer ", "x-api-key": "", "x-goog-api-key": "", "api-key": "" };

/** A secret that the egress gateway puts into the actor's requests. The actor never sees it. */
export interface Inject {
  /** `NAME`, `ATESPACE/NAME` or an `ate-secret://` URI. */
  secret: string;
  /** `HOST[:PORT]`, or `http://HOST[:PORT]` to send it in the clear. The actor may then reach it. */
  host: string;
  /** By default whichever the request has of authorization, x-api-key, x-goog-api-key and api-key. */
  header?: string | undefined;
  /** With `header`: what goes before the secret. */
  prefix?: string | undefined;
  /** With `image`: a variable to set to a placeholder. */
  env?: string | undefined;
}

/** With none of these, an actor has its template's policy. */
export interface Egress {
  /** `HOST` (HTTPS and HTTP), `HOST:PORT` (HTTPS), `http://HOST[:PORT]` or `tcp://HOST:PORT`. */
  allow?: readonly string[] | undefined;
  secrets?: readonly Inject[] | undefined;
  /** More rules, as a manifest has them. */
  egress?: readonly Loose<EgressRuleJson>[] | undefined;
}

interface Opening {
  protocol: string;
  host: string;
  port: number;
  allowWebsocket?: true;
  replaceHeaders?: { header: string; prefix: string; credentialUri: string }[];
}

export function egressRules({ allow, secrets, egress }: Egress, atespace: string): EgressRule[] | undefined {
  if (!allow && !secrets && !egress) return undefined;
  // The server takes one rule for each host and port.
  const openings = new Map<string, Opening>();
  const open = (wanted: Opening) => {
    const key = `${wanted.host}:${wanted.port}`;
    const opening = openings.get(key) ?? wanted;
    if (opening.protocol !== wanted.protocol) throw new InvalidArgumentError(`${key} is given two protocols`);
    openings.set(key, opening);
    return opening;
  };
  for (const wanted of (allow ?? []).flatMap(destinations)) {
    if (open(wanted).protocol !== "tcp") open(wanted).allowWebsocket = true;
  }
  for (const { secret, host, header, prefix = "" } of secrets ?? []) {
    const [wanted] = destinations(host);
    if (wanted.protocol === "tcp" || wanted.host === "*") {
      throw new InvalidArgumentError(`a secret cannot go to ${host}; name an HTTPS or HTTP host`);
    }
    const credentialUri = secretUri(secret, atespace);
    const headers = Object.entries(header ? { [header]: prefix } : KEY_HEADERS);
    (open(wanted).replaceHeaders ??= []).push(
      ...headers.map(([header, prefix]) => ({ header, prefix, credentialUri })),
    );
  }
  const rules = [...[...openings.values()].map(toRule), ...(egress ?? [])];
  return rules.map((rule) => fromManifest(EgressRuleSchema, rule));
}

function toRule({ protocol, host, port, allowWebsocket, replaceHeaders }: Opening): object {
  const effects = replaceHeaders && { replaceHeaders };
  return { [protocol]: { hostnames: [host], ports: { numbers: [port] }, allowWebsocket, effects } };
}

function destinations(text: string): [Opening, ...Opening[]] {
  const form = /^(?:(https?|tcp):\/\/)?([^\s/:]+)(?::(\d+))?\/?$/;
  const [, scheme, host, port] = form.exec(text.toLowerCase()) ?? [];
  if (!host || (scheme === "tcp" && !port)) {
    throw new InvalidArgumentError(`"${text}" is not HOST, HOST:PORT, http://HOST[:PORT] or tcp://HOST:PORT`);
  }
  const first = { protocol: scheme ?? "https", host, port: Number(port ?? (scheme === "http" ? 80 : 443)) };
  return scheme || port ? [first] : [first, { protocol: "http", host, port: 80 }];
}

function secretUri(secret: string, home: string): string {
  if (secret.startsWith("ate-secret://")) return secret;
  const { atespace, name } = parseRef(secret, home);
  return `ate-secret://hibernal.local/${atespace}/${name}`;
}
