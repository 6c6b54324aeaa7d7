/** From gRPC's statuses to errors. */

import type { IncomingHttpHeaders } from "node:http2";
import { unescape } from "node:querystring";

import * as errors from "../errors.js";

/** From code 1 on. */
const BY_CODE = [
  errors.CancelledError,
  errors.UnknownError,
  errors.InvalidArgumentError,
  errors.DeadlineExceededError,
  errors.NotFoundError,
  errors.AlreadyExistsError,
  errors.PermissionDeniedError,
  errors.ResourceExhaustedError,
  errors.FailedPreconditionError,
  errors.AbortedError,
  errors.OutOfRangeError,
  errors.UnimplementedError,
  errors.InternalError,
  errors.UnavailableError,
  errors.DataLossError,
  errors.UnauthenticatedError,
];

export function statusError(code: number, message: string): errors.StatusError {
  return new (BY_CODE[code - 1] ?? errors.UnknownError)(message);
}

/** The failure that a call's last headers tell of, if any. */
export function failureIn(headers: IncomingHttpHeaders): errors.StatusError | undefined {
  const { "grpc-status": code = "0", "grpc-message": message = "" } = headers;
  // Unlike decodeURIComponent, it takes a message that a proxy has cut short.
  return code === "0" ? undefined : statusError(Number(code), unescape(String(message)));
}

/** For a promise's `catch`: gives undefined in place of one kind of error. */
export function ignoring(kind: abstract new (...args: never[]) => Error, when = true) {
  return (error: unknown): undefined => {
    if (!when || !(error instanceof kind)) throw error;
  };
}
