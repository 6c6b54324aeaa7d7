"""An actor that holds a rising number in its memory and its files, and what it has been promised."""

import grpc
import httpx


class Refused(Exception):
    """By the gateway, or by a workload that could not write."""


# What a client may see of a fault. The last two come from a client that was closed under a call.
FAILURES = (Refused, grpc.RpcError, httpx.HTTPError, RuntimeError, ValueError)
# A script that was held up by a fault may run after a later one, and then changes nothing.
WRITE = """
echo "${{number:-0}} $(cat /root/number 2>&- || echo 0) $(cat /data/number 2>&- || echo 0)"
[ {0} -le "${{number:-0}}" ] || {{ number={0} && echo {0} >/root/number && echo {0} >/data/number; }}
"""


class Ledger:
    """A call that failed may or may not have had its effect, so the number is known to lie in a range."""

    def __init__(self, actor, number=0):
        self.actor = actor
        self.least = self.most = number
        # The least that its newest snapshot holds.
        self.saved = number

    def write(self):
        """Checks the number, in all three places, and raises it. It wakes the actor."""
        most = self.most
        self.most += 1
        reply = self.actor.send(WRITE.format(self.most))
        if reply.status_code != 200 or reply.headers.get("exit-status") != "0":
            raise Refused(reply.text)
        memory, *files = map(int, reply.text.split())
        assert self.least <= memory <= most, f"{self.actor.name} has lost what it was told"
        assert files == [memory] * 2, f"{self.actor.name} has memory and files of different times"
        self.least = self.most

    def suspend(self, mode="UNSPECIFIED"):
        self.actor.suspend(mode)
        self.saved = self.least

    def checkpoint(self):
        self.actor.checkpoint()
        self.saved = self.least

    def revert(self):
        self.least = self.saved
        self.actor.revert()

    def of_clone(self, actor):
        clone = Ledger(actor, self.least)
        clone.most = self.most
        return clone
