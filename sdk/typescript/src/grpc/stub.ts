/**
 * Typed gRPC clients for protobuf-es's services, on node:http2.
 *
 * Safe retries need to know who failed, so a status here is always the server's, and a lost connection is
 * always UNAVAILABLE. connect-node reports a reset as ABORTED, which would say that nothing was done.
 */

import type { ClientHttp2Stream, IncomingHttpHeaders } from "node:http2";

import type * as pb from "@bufbuild/protobuf";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";

import { HibernalError, InternalError, InvalidArgumentError, UnavailableError } from "../errors.js";
import type { Channel } from "./channel.js";
import { frame, Unframer } from "./frames.js";
import { failureIn } from "./status.js";

export interface Abortable {
  /** Ends the call, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
}

export interface CallOptions extends Abortable {
  headers?: Record<string, string> | undefined;
}

type Many<T> = Iterable<T> | AsyncIterable<T>;
type Method<Kind, In, Out> = (
  request: Kind extends "client_streaming" | "bidi_streaming" ? Many<In> : In,
  options?: CallOptions,
) => Kind extends "server_streaming" | "bidi_streaming" ? AsyncGenerator<Out, void> : Promise<Out>;

export type Stub<Service extends pb.DescService> = {
  [Name in keyof Service["method"]]: Method<
    Service["method"][Name]["methodKind"],
    pb.MessageInitShape<Service["method"][Name]["input"]>,
    pb.MessageShape<Service["method"][Name]["output"]>
  >;
};

type Request = pb.MessageInitShape<pb.DescMessage>;

export function createStub<Service extends pb.DescService>(
  service: Service,
  channel: Channel,
  metadata: () => Record<string, string>,
): Stub<Service> {
  const methods = service.methods.map((method) => {
    const start = (request: Request | Many<Request>, { signal, headers }: CallOptions = {}) =>
      exchange(channel, method, request, { signal, headers: { ...metadata(), ...headers } });
    const hasOneReply = method.methodKind === "unary" || method.methodKind === "client_streaming";
    const finish = async (...args: Parameters<typeof start>) => only(start(...args));
    return [method.localName, hasOneReply ? finish : start];
  });
  return Object.fromEntries(methods);
}

async function only<T>(replies: AsyncIterable<T>): Promise<T> {
  let last: T | undefined;
  for await (last of replies);
  if (last === undefined) throw new InternalError("the server sent no reply");
  return last;
}

async function* exchange(
  channel: Channel,
  method: pb.DescMethod,
  request: Request | Many<Request>,
  { signal, headers }: CallOptions,
): AsyncGenerator<pb.Message, void> {
  signal?.throwIfAborted();
  const hasOneRequest = method.methodKind === "unary" || method.methodKind === "server_streaming";
  const body = hasOneRequest ? encode(method, request as Request) : undefined;
  const path = `/${method.parent.typeName}/${method.name}`;
  const grpc = { ":method": "POST", ":path": path, "content-type": "application/grpc", te: "trailers" };
  const stream = await channel.open({ ...headers, ...grpc }, signal);

  let status: IncomingHttpHeaders = {};
  let sendFailure: { error: unknown } | undefined;
  let cause: unknown;
  stream.on("error", () => {});
  stream.once("trailers", (trailers) => (status = trailers));
  stream.once("response", (head) => {
    status = head;
    if (head[":status"] !== 200) stream.destroy(new Error(`the answer was HTTP ${head[":status"]}`));
  });
  if (body) {
    stream.end(body);
  } else {
    send(stream, method, request as Many<Request>).catch((error: unknown) => {
      sendFailure = { error };
      stream.destroy(new Error("its requests failed"));
    });
  }

  try {
    const unframer = new Unframer();
    for await (const piece of stream) {
      for (const message of unframer.push(piece)) {
        signal?.throwIfAborted();
        yield fromBinary(method.output, message);
      }
    }
    if (status["grpc-status"] === "0" && unframer.isBetweenMessages) return;
  } catch (error) {
    cause = error;
  } finally {
    stream.destroy();
  }
  signal?.throwIfAborted();
  channel.throwIfClosed();
  if (sendFailure) throw sendFailure.error;
  if (cause instanceof HibernalError) throw cause;
  const why = cause instanceof Error ? `: ${cause.message}` : "";
  throw failureIn(status) ?? new UnavailableError(`${method.name} lost its connection${why}`, { cause });
}

/** Throws only what `requests` does. If the stream has ended, its reader says why. */
async function send(
  stream: ClientHttp2Stream,
  method: pb.DescMethod,
  requests: Many<Request>,
): Promise<void> {
  for await (const request of requests) {
    const framed = encode(method, request);
    if (!stream.writable || (await new Promise<unknown>((done) => stream.write(framed, done)))) return;
  }
  stream.end();
}

function encode(method: pb.DescMethod, request: Request): Buffer {
  try {
    return frame(toBinary(method.input, create(method.input, request)));
  } catch (cause) {
    throw new InvalidArgumentError((cause as Error).message, { cause });
  }
}
