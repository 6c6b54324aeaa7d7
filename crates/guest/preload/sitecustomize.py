"""Reseeds Python's shared generators when the guest says that this process is a clone: see src/reseed.rs.

Every Python in the container compiles this at start-up, even Python 2, so it has only the oldest syntax
and imports next to nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable  # noqa: F401
    from types import ModuleType  # noqa: F401


def cover(address):
    # type: (str) -> None
    import _signal
    import _socket

    with open("/proc/self/auxv", "rb", 0) as file:
        auxv = file.read()
    # Applications may patch these modules later.
    socket, getpid, urandom, real_pause = _socket.socket, os.getpid, os.urandom, _signal.pause
    signals, is_reseeding = [0], [False]

    def enrol():
        # type: () -> None
        try:
            guest = socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
            try:
                guest.settimeout(1)
                guest.connect("\0" + address)
                guest.send(str(getpid()).encode() + b" " + auxv)
            finally:
                guest.close()
        except Exception:
            pass

    def reseed_numpy(module):
        # type: (ModuleType) -> None
        # The code that this handler interrupted may hold the lock, and then seeding would never return.
        lock = module.mtrand._rand._bit_generator.lock
        if lock.acquire(timeout=1):
            lock.release()
            module.seed()

    reseeders = {
        "random": lambda it: it._inst.seed(),
        "numpy.random": reseed_numpy,
        "_ssl": lambda it: it.RAND_add(urandom(48), 48),
        # Its wheels have an OpenSSL of their own, which moved in release 41.
        "cryptography.hazmat.bindings._rust": lambda it: it._openssl.lib.RAND_add(urandom(48), 48, 48),
        "cryptography.hazmat.bindings._openssl": lambda it: it.lib.RAND_add(urandom(48), 48, 48),
    }  # type: dict[str, Callable[[ModuleType], object]]

    def reseed(*_):
        # type: (*object) -> None
        signals[0] += 1
        # The guest repeats its signal until it hears back, and handlers nest.
        if is_reseeding[0]:
            return
        is_reseeding[0] = True
        try:
            for name, reseeder in reseeders.items():
                try:
                    reseeder(sys.modules[name])
                except Exception:
                    # Not loaded, or only half.
                    pass
            enrol()
        finally:
            is_reseeding[0] = False

    def pause():
        # type: () -> None
        """Waits for a signal. Many programs exit when this returns, so a clone's wake does not count."""
        before = None
        while before != signals[0]:
            before = signals[0]
            real_pause()

    _signal.signal(_signal.SIGURG, reseed)
    _signal.pause = pause
    if "signal" in sys.modules:
        vars(sys.modules["signal"])["pause"] = pause
    enrol()
    os.register_at_fork(after_in_child=enrol)


try:
    if os.environ.get("HIBERNAL_RESEED") != "0":
        cover(os.environ["HIBERNAL_RESEED_SOCKET"])
except Exception:
    # An old Python, or a subinterpreter.
    pass

# Gives way to the module that this one hides. If there is none, `site` expects the ImportError.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
hidden = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
