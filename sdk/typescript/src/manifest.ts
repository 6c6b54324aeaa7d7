/** Manifests: protobuf's JSON form, with units on sizes and durations. */

import { type DescMessage, fromJson, type JsonValue, type MessageShape, toJson } from "@bufbuild/protobuf";
import { DurationSchema } from "@bufbuild/protobuf/wkt";

import { InvalidArgumentError } from "./errors.js";
import type { ActorTemplateJson } from "./proto.js";
import { bytes, toDuration } from "./units.js";

/** JSON has 64-bit integers as strings; a manifest may have numbers. */
export type Loose<T> = T extends readonly (infer Item)[]
  ? readonly Loose<Item>[]
  : T extends object
    ? { [Key in keyof T]: Key extends Counted ? number | T[Key] : Loose<T[Key]> }
    : T;
type Counted = `${string}${"Bytes" | "Millicores" | "Seconds"}`;

export type Manifest = Loose<ActorTemplateJson>;

export function fromManifest<Schema extends DescMessage>(
  schema: Schema,
  value: object,
): MessageShape<Schema> {
  try {
    return fromJson(schema, withoutUnits(schema, value) as JsonValue);
  } catch (cause) {
    throw new InvalidArgumentError((cause as Error).message, { cause });
  }
}

/** Leaves what does not fit the schema for `fromJson` to refuse. */
function withoutUnits(schema: DescMessage, value: unknown): unknown {
  if (Array.isArray(value)) return value.map((item) => withoutUnits(schema, item));
  if (schema.typeName === DurationSchema.typeName && typeof value === "string") {
    return toJson(DurationSchema, toDuration(value)!);
  }
  if (typeof value !== "object" || value === null) return value;
  const given = Object.entries(value).filter(([, item]) => item !== undefined);
  const entries = given.map(([key, item]) => {
    const field = schema.fields.find(({ name, jsonName }) => key === jsonName || key === name);
    if (field?.message) return [key, withoutUnits(field.message, item)];
    if (typeof item !== "string") return [key, item];
    if (field?.name.endsWith("_bytes")) return [key, String(bytes(item))];
    return [key, field?.name.endsWith("_millicores") ? item.replace(/m$/, "") : item];
  });
  return Object.fromEntries(entries);
}
