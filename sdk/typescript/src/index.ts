/// <reference types="node" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />

export { Actor, type ActorUpdate, type Clone, type Fidelity, type State, type Tier } from "./actor.js";
export { type Change, Client, type ClientOptions, type Outcome, type WatchOptions } from "./client.js";
export type { ExecOptions, SpawnOptions } from "./commands.js";
export type { Raw } from "./connection.js";
export type { Inject } from "./egress.js";
export * from "./errors.js";
export type { FileChange, FileInfo, FileOptions, Files, FileWatch } from "./files.js";
export type { FetchOptions } from "./gateway.js";
export type { Abortable, CallOptions, Stub } from "./grpc/stub.js";
export type { Images } from "./images.js";
export type { ActorEvent, EventOptions, LogLine, LogOptions } from "./journal.js";
export type { LaunchSpec, Policy } from "./launch.js";
export type { Manifest } from "./manifest.js";
export { CommandFailedError, type Output, Process, Result, type SignalName } from "./process.js";
export * as proto from "./proto.js";
export type { Atespaces, Secrets, Tags, Templates } from "./resources.js";
export type { Duration, Size } from "./units.js";
export type { Data } from "./upload.js";
export type { WaitOptions } from "./waiting.js";
