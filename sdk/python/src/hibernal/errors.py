"""What the client raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from . import proto
    from ._models import Result


class HibernalError(Exception):
    #: The name of the gRPC status, if it stands for one.
    code: ClassVar[str | None] = None

    @property
    def message(self) -> str:
        return str(self.args[0]) if self.args else ""

    def __str__(self) -> str:
        return self.message


class ConfigError(HibernalError):
    """The settings that say how to reach and trust the server are missing or wrong."""


class GoldenFailed(HibernalError):
    """A template's golden snapshot could not be built."""


class ActorCrashed(HibernalError):
    def __init__(self, message: str, crash: proto.ActorCrash) -> None:
        super().__init__(message, crash)
        self.crash = crash


class CommandFailed(HibernalError):
    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)
        self.result = result


class Cancelled(HibernalError):
    code = "CANCELLED"


class Unknown(HibernalError):
    code = "UNKNOWN"


class InvalidArgument(HibernalError, ValueError):
    code = "INVALID_ARGUMENT"


class DeadlineExceeded(HibernalError, TimeoutError):
    code = "DEADLINE_EXCEEDED"


class NotFound(HibernalError):
    code = "NOT_FOUND"


class AlreadyExists(HibernalError):
    code = "ALREADY_EXISTS"


class PermissionDenied(HibernalError):
    code = "PERMISSION_DENIED"


class ResourceExhausted(HibernalError):
    code = "RESOURCE_EXHAUSTED"


class FailedPrecondition(HibernalError):
    code = "FAILED_PRECONDITION"


class Aborted(HibernalError):
    code = "ABORTED"


class OutOfRange(HibernalError):
    code = "OUT_OF_RANGE"


class Unimplemented(HibernalError):
    code = "UNIMPLEMENTED"


class Internal(HibernalError):
    code = "INTERNAL"


class Unavailable(HibernalError):
    code = "UNAVAILABLE"


class DataLoss(HibernalError):
    code = "DATA_LOSS"


class Unauthenticated(HibernalError):
    code = "UNAUTHENTICATED"


# They are defined in the order of their numbers.
_BY_NUMBER = dict(enumerate((it for it in HibernalError.__subclasses__() if it.code), start=1))


def from_status(number: int, message: str) -> HibernalError:
    return _BY_NUMBER.get(number, Unknown)(message)
