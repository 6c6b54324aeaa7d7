"""All that comes before the port opens is done once, for the golden snapshot that books start from."""

import signal
import socket
import traceback

from hibernal import inside

from studio.pipeline import make_book

with socket.create_server(("0.0.0.0", 80)):
    order = inside.wait_for_assignment().parameters
    try:
        with inside.hold_awake():
            make_book(order)
    except Exception as error:
        # An exit would count as a crash, and the actor would be recovered only to fail again.
        traceback.print_exc()
        inside.emit({"reason": str(error)[:500]}, type="failed")
    # The template's policy suspends it from here, and a download wakes it.
    while True:
        signal.pause()
