"""The client of Hibernal. Code that runs in an actor wants `hibernal.inside`.

Names are imported when first used, so that `hibernal.inside` needs nothing but the standard library.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import inside, proto
    from ._async.actor import AsyncActor
    from ._async.client import AsyncClient
    from ._async.process import AsyncProcess
    from ._egress import Inject
    from ._launch import Clone, LaunchSpec, Policy
    from ._models import Change, Event, FileChange, FileInfo, LogLine, Outcome, Output, Result
    from ._sync.actor import Actor
    from ._sync.client import Client
    from ._sync.process import Process
    from .errors import (
        Aborted,
        ActorCrashed,
        AlreadyExists,
        Cancelled,
        CommandFailed,
        ConfigError,
        DataLoss,
        DeadlineExceeded,
        FailedPrecondition,
        GoldenFailed,
        HibernalError,
        Internal,
        InvalidArgument,
        NotFound,
        OutOfRange,
        PermissionDenied,
        ResourceExhausted,
        Unauthenticated,
        Unavailable,
        Unimplemented,
        Unknown,
    )

__all__ = [
    "Aborted",
    "Actor",
    "ActorCrashed",
    "AlreadyExists",
    "AsyncActor",
    "AsyncClient",
    "AsyncProcess",
    "Cancelled",
    "Change",
    "Client",
    "Clone",
    "CommandFailed",
    "ConfigError",
    "DataLoss",
    "DeadlineExceeded",
    "Event",
    "FailedPrecondition",
    "FileChange",
    "FileInfo",
    "GoldenFailed",
    "HibernalError",
    "Inject",
    "Internal",
    "InvalidArgument",
    "LaunchSpec",
    "LogLine",
    "NotFound",
    "OutOfRange",
    "Outcome",
    "Output",
    "PermissionDenied",
    "Policy",
    "Process",
    "ResourceExhausted",
    "Result",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Unknown",
    "inside",
    "proto",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name.islower():
            return importlib.import_module(f".{name}", __name__)
        flavour = "_async" if name.startswith("Async") else "_sync"
        homes = (
            importlib.import_module(f".{it}", __name__) for it in ("errors", "_models", "_launch", flavour)
        )
        globals()[name] = found = next(getattr(home, name) for home in homes if hasattr(home, name))
        return found

    def __dir__() -> list[str]:
        return __all__
