"""Clusters whose leases lapse soon."""

from rig import witness

LEASE = 3
# Arguments for `Cluster`.
SHORT_LEASE = {"control_flags": ["--lease", f"{LEASE}s"], "node_flags": witness.NODE_FLAGS}
FAIL_OVER = {"on_node_loss": "ON_NODE_LOSS_FAIL_OVER"}


def move_expiry(node, seconds):
    """Changes the database's idea of a lease, and not the node's."""
    expiry = f"(SELECT now FROM clock) + {seconds * 1000}"
    assert node.cluster.query(f"UPDATE leases SET expiry = {expiry} WHERE worker = '{node.name}' RETURNING 1")
