import type { ActorCrash } from "./proto.js";

/** What the SDK throws, apart from a signal's reason and the errors of local files. */
export class HibernalError extends Error {
  override name = this.constructor.name;
}

/** The settings cannot be read, or do not fit the server. */
export class ConfigError extends HibernalError {}

export class GoldenFailedError extends HibernalError {}

export class ActorCrashedError extends HibernalError {
  constructor(
    actor: string,
    readonly crash: ActorCrash | undefined,
  ) {
    super(`actor ${actor} crashed: ${crash?.message}`);
  }
}

/** A gRPC status. */
export abstract class StatusError extends HibernalError {
  abstract readonly code: string;
}

export class CancelledError extends StatusError {
  readonly code = "CANCELLED";
}

export class UnknownError extends StatusError {
  readonly code = "UNKNOWN";
}

export class InvalidArgumentError extends StatusError {
  readonly code = "INVALID_ARGUMENT";
}

export class DeadlineExceededError extends StatusError {
  readonly code = "DEADLINE_EXCEEDED";
}

export class NotFoundError extends StatusError {
  readonly code = "NOT_FOUND";
}

export class AlreadyExistsError extends StatusError {
  readonly code = "ALREADY_EXISTS";
}

export class PermissionDeniedError extends StatusError {
  readonly code = "PERMISSION_DENIED";
}

export class ResourceExhaustedError extends StatusError {
  readonly code = "RESOURCE_EXHAUSTED";
}

export class FailedPreconditionError extends StatusError {
  readonly code = "FAILED_PRECONDITION";
}

export class AbortedError extends StatusError {
  readonly code = "ABORTED";
}

export class OutOfRangeError extends StatusError {
  readonly code = "OUT_OF_RANGE";
}

export class UnimplementedError extends StatusError {
  readonly code = "UNIMPLEMENTED";
}

export class InternalError extends StatusError {
  readonly code = "INTERNAL";
}

export class UnavailableError extends StatusError {
  readonly code = "UNAVAILABLE";
}

export class DataLossError extends StatusError {
  readonly code = "DATA_LOSS";
}

export class UnauthenticatedError extends StatusError {
  readonly code = "UNAUTHENTICATED";
}
